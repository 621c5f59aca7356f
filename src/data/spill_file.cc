#include "data/spill_file.h"

#include "platform/error.h"
#include "platform/scratch_file.h"

namespace graft {

void SpillFile::append(std::span<const std::uint32_t> entry) {
  constexpr std::size_t kBufferWords = std::size_t{64} << 10;
  if (unwritten_.size() + entry.size() > (file_ ? kBufferWords : kMaxWordsInMemory)) spill();
  unwritten_.insert(unwritten_.end(), entry.begin(), entry.end());
  offsets_.push_back(offsets_.back() + entry.size());
}

void SpillFile::spill() {
  try {
    if (!file_) {
      path_ = temporary_folder() / "graft-tokens";
      file_ = temporary_file(path_.parent_path());
    }
    write_all(file_, std::as_bytes(std::span(unwritten_)), path_);
  } catch (const Error& error) {
    fail("{}; set TMPDIR to a folder with room for the data's tokens", error.what());
  }
  unwritten_ = std::vector<std::uint32_t>();
}

std::vector<std::uint32_t> SpillFile::read(std::int64_t index) const {
  ensure(index >= 0 && index + 1 < std::ssize(offsets_), "an entry of the spill file");
  const std::int64_t first = offsets_[index];
  const std::int64_t size = offsets_[index + 1] - first;
  if (const std::int64_t from_end = offsets_.back() - first; from_end <= std::ssize(unwritten_)) {
    return {unwritten_.end() - from_end, unwritten_.end() - from_end + size};
  }
  std::vector<std::uint32_t> entry(size);
  read_at(file_, first * std::int64_t{sizeof(std::uint32_t)},
          std::as_writable_bytes(std::span(entry)), path_);
  return entry;
}

}  // namespace graft
