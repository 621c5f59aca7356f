#include "platform/open_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "platform/error.h"
#include "platform/process.h"

namespace graft {
namespace {

FileStatus status_at(int descriptor, const char* path, int flags) {
  struct stat status {};
  if (::fstatat(descriptor, path, &status, flags) != 0) return {};
  return {.exists = true,
          .is_own = status.st_uid == ::geteuid(),
          .is_regular = S_ISREG(status.st_mode),
          .device = static_cast<std::int64_t>(status.st_dev),
          .inode = static_cast<std::int64_t>(status.st_ino),
          .size = status.st_size,
          .changed_nanoseconds = status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec};
}

}  // namespace

OpenFile::OpenFile(Path path, Mode mode) : path_(std::move(path)) {
  if (mode == Mode::Temporary) {
    std::string name = path_.string() + "-XXXXXX";
    file_ = FileDescriptor(::mkostemp(name.data(), O_CLOEXEC));
    if (file_) ::unlink(name.c_str());
  } else {
    const int flags = mode == Mode::Append ? O_RDWR | O_APPEND : O_WRONLY | O_TRUNC;
    file_ = FileDescriptor(::open(path_.c_str(), flags | O_CREAT | O_CLOEXEC, 0666));
  }
  check(file_.get() >= 0);
}

OpenFile::OpenFile(std::string_view contents)
    : path_("a file in memory"), file_(::memfd_create("graft", MFD_CLOEXEC)) {
  check(file_.get() >= 0);
  write(contents);
}

void OpenFile::check(bool done) const {
  if (!done) fail("cannot write {}: {}", path_.string(), errno_text());
}

std::int64_t OpenFile::size() const { return status_of(file_.get()).size; }

void OpenFile::truncate(std::int64_t size) const { check(::ftruncate(file_.get(), size) == 0); }

void OpenFile::flush() const { check(::fsync(file_.get()) == 0); }

void OpenFile::read_at(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(file_.get(), bytes.data(), bytes.size(), offset));
    if (count <= 0) {
      fail("cannot read {}: {}", path_.string(), count < 0 ? errno_text() : "it was cut short");
    }
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += count;
  }
}

// /tmp is often held in memory, and /var/tmp is not.
Path temporary_folder() {
  if (const std::string chosen = environment("TMPDIR"); !chosen.empty()) return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

FileLock::FileLock(const Path& path, bool waits, int permissions) {
  const int flags = path.has_filename() ? O_RDWR | O_CREAT : O_RDONLY | O_DIRECTORY;
  file = FileDescriptor(::open(path.c_str(), flags | O_CLOEXEC, permissions));
  if (!file) return;
  is_taken = TEMP_FAILURE_RETRY(::flock(file.get(), waits ? LOCK_EX : LOCK_EX | LOCK_NB)) == 0;
  is_busy = !is_taken && errno == EWOULDBLOCK;
}

FileStatus status_of(const Path& path) { return status_at(AT_FDCWD, path.c_str(), 0); }

FileStatus status_of(int descriptor) { return status_at(descriptor, "", AT_EMPTY_PATH); }

int duplicate_descriptor(int descriptor) { return ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0); }

bool exchange_entries(const Path& left, const Path& right) {
  return ::renameat2(AT_FDCWD, left.c_str(), AT_FDCWD, right.c_str(), RENAME_EXCHANGE) == 0;
}

void flush_folder(const Path& path) {
  const FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

void make_private_folder(const Path& path) {
  std::error_code unknown;
  if (path.empty() || is_directory(path, unknown)) return;
  make_private_folder(path.parent_path());
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    fail_input("cannot create the folder {}: {}", path.string(), errno_text());
  }
}

}  // namespace graft
