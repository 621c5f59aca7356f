#include "platform/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "platform/error.h"
#include "platform/machine.h"
#include "platform/mappings.h"
#include "platform/open_file.h"
#include "platform/process.h"

namespace graft {
namespace {

std::string name_of(const FileDescriptor& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

/// A file that goes with its process unless it is linked, or none if the system has no such files.
FileDescriptor open_unnamed(const Path& folder) {
  FileDescriptor file(::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  return file && ::access(name_of(file).c_str(), F_OK) == 0 ? std::move(file) : FileDescriptor();
}

}  // namespace

Path folder_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

FileDescriptor::FileDescriptor(FileDescriptor&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)) {}

FileDescriptor& FileDescriptor::operator=(FileDescriptor&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::string errno_text() { return std::generic_category().message(errno); }

FileDescriptor open_for_reading(const Path& path) {
  FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || ::fstat(file.get(), &status) != 0) {
    fail_input("cannot read {}: {}", path.string(), errno_text());
  }
  if (S_ISDIR(status.st_mode)) fail_input("{} is a folder; a file is needed", path.string());
  return file;
}

void write_all(const FileDescriptor& file, std::span<const std::byte> bytes, const Path& path) {
  if (write_to(file.get(), {reinterpret_cast<const char*>(bytes.data()), bytes.size()})) return;
  fail("cannot write {}: {}", path.string(), errno_text());
}

std::string read_file(const Path& path, std::size_t max_bytes) {
  const FileDescriptor file = open_for_reading(path);
  std::string text;
  std::array<char, 1 << 16> buffer{};
  while (true) {
    const ssize_t count = ::read(file.get(), buffer.data(), buffer.size());
    if (count == 0) return text;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}", path.string(), errno_text());
    text.append(buffer.data(), static_cast<std::size_t>(count));
    if (text.size() > max_bytes) {
      fail_input("{} is larger than the limit of {} bytes for such a file", path.string(),
                 max_bytes);
    }
  }
}

void MappedFile::release_pages() const {
  if (access_ == FileAccess::Copy || bytes_.empty()) return;
  ::madvise(const_cast<std::byte*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

MappedFile::MappedFile(const Path& path, FileAccess access) : access_(access) {
  FileDescriptor file = open_for_reading(path);
  const off_t size = ::lseek(file.get(), 0, SEEK_END);
  if (size < 0) fail_input("cannot map {}: {}", path.string(), errno_text());
  if (size == 0) return;
  const auto length = static_cast<std::size_t>(size);
  const bool copies = access == FileAccess::Copy;
  if (copies && size > available_memory()) {
    fail_input("{} is larger than the free memory", path.string());
  }
  void* address =
      copies ? ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
             : ::mmap(nullptr, length, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) fail("cannot map {}: {}", path.string(), errno_text());
  auto* start = static_cast<std::byte*>(address);
  for (off_t done = 0; copies && done < size;) {
    const ssize_t count = ::pread(file.get(), start + done, size - done, done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      const std::string cause = count < 0 ? errno_text() : "it was cut short while being read";
      ::munmap(address, length);
      fail_input("cannot read {}: {}", path.string(), cause);
    }
    done += count;
  }
  bytes_ = {start, length};
  if (!copies) watch_mapping(bytes_, std::move(file), path);
}

MappedFile::MappedFile(MappedFile&& other) noexcept
    : bytes_(std::exchange(other.bytes_, {})), access_(other.access_) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(access_, other.access_);
  return *this;
}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  forget_mapping(bytes_);
  ::munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

AtomicFile::AtomicFile(Path path, Draft draft)
    : path_(std::move(path)),
      temporary_(fmt::format("{}.{}{}", path_.string(), ::getpid(), kSuffix)),
      file_(draft == Draft::Unnamed ? open_unnamed(folder_of(path_)) : FileDescriptor()),
      is_unnamed_(file_) {
  if (is_unnamed_) return;
  file_ =
      FileDescriptor(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file_) fail("cannot write {}: {}", path_.string(), errno_text());
}

AtomicFile::~AtomicFile() {
  if (file_) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) { write_all(file_, bytes, path_); }

void AtomicFile::commit() {
  if (::fsync(file_.get()) != 0) fail("cannot write {}: {}", path_.string(), errno_text());
  if (is_unnamed_) {
    // A link cannot replace a file, as a rename can.
    ::unlink(temporary_.c_str());
    if (::linkat(AT_FDCWD, name_of(file_).c_str(), AT_FDCWD, temporary_.c_str(),
                 AT_SYMLINK_FOLLOW) != 0) {
      fail("cannot write {}: {}", path_.string(), errno_text());
    }
  }
  rename_durably(temporary_, path_);
  file_ = FileDescriptor();
}

void write_file_atomically(const Path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

void rename_durably(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    fail("cannot write {}: {}", to.string(), errno_text());
  }
  flush_folder(folder_of(to));
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail("cannot create the folder {}: {}", path.string(), error.message());
}

}  // namespace graft
