#include "platform/scratch_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "platform/error.h"

namespace graft {

FileDescriptor memory_file(std::string_view contents) {
  FileDescriptor file(::memfd_create("graft", MFD_CLOEXEC));
  if (!file) fail("cannot create a file in memory: {}", errno_text());
  write_all(file, std::as_bytes(std::span(contents)), "a file in memory");
  return file;
}

// /tmp is often held in memory, and /var/tmp is not.
Path temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

FileDescriptor temporary_file(const Path& folder) {
  std::string name = folder / "graft-XXXXXX";
  FileDescriptor file(::mkostemp(name.data(), O_CLOEXEC));
  if (!file) fail("cannot create a file in {}: {}", folder.string(), errno_text());
  ::unlink(name.c_str());
  return file;
}

void read_at(const FileDescriptor& file, std::int64_t offset, std::span<std::byte> bytes,
             const Path& path) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(file.get(), bytes.data(), bytes.size(), offset));
    if (count <= 0) {
      fail("cannot read {}: {}", path.string(), count < 0 ? errno_text() : "it was cut short");
    }
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += count;
  }
}

}  // namespace graft
