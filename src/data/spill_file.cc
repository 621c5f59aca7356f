#include "data/spill_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kBufferWords = std::size_t{64} << 10;
constexpr const char* kWayOut = "set TMPDIR to a folder with room for the data's tokens";

// /tmp is often held in memory, and /var/tmp is not.
Path temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

}  // namespace

SpillFile::SpillFile() : folder_(temporary_folder()) {
  std::string name = folder_ / "graft-tokens-XXXXXX";
  file_ = FileDescriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (!file_) fail("cannot create a file in {}: {}; {}", folder_.string(), errno_text(), kWayOut);
  ::unlink(name.c_str());
}

void SpillFile::append(std::span<const std::uint32_t> entry) {
  unwritten_.insert(unwritten_.end(), entry.begin(), entry.end());
  offsets_.push_back(offsets_.back() + entry.size());
  if (unwritten_.size() >= kBufferWords) flush();
}

void SpillFile::flush() {
  try {
    write_all(file_, std::as_bytes(std::span(unwritten_)), folder_ / "graft-tokens");
  } catch (const Error& error) {
    fail("{}; {}", error.what(), kWayOut);
  }
  unwritten_.clear();
}

std::vector<std::uint32_t> SpillFile::read(std::int64_t index) const {
  ensure(index >= 0 && index + 1 < std::ssize(offsets_), "an entry of the spill file");
  std::vector<std::uint32_t> entry(offsets_[index + 1] - offsets_[index]);
  auto position = static_cast<off_t>(offsets_[index] * sizeof(std::uint32_t));
  for (auto rest = std::as_writable_bytes(std::span(entry)); !rest.empty();) {
    const ssize_t count = ::pread(file_.get(), rest.data(), rest.size(), position);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read tokens back from {}: {}", folder_.string(), errno_text());
    ensure(count > 0, "a flushed spill file");
    rest = rest.subspan(static_cast<std::size_t>(count));
    position += count;
  }
  return entry;
}

}  // namespace graft
