#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "platform/file.h"

namespace graft {

/// A file that is written in place, unlike an AtomicFile. Each failure throws an Error that names
/// it.
class OpenFile {
 public:
  /// Both create it if it is missing. A temporary file only lies in the path's folder: it has no
  /// name, so nothing is left however the process ends.
  enum class Mode { Replace, Append, Temporary };

  OpenFile(Path path, Mode mode);
  /// One that lies in memory, for another process to read or write.
  explicit OpenFile(std::string_view contents);

  int descriptor() const { return file_.get(); }
  std::int64_t size() const;

  void write(std::span<const std::byte> bytes) const { write_all(file_, bytes, path_); }
  void write(std::string_view text) const { write(std::as_bytes(std::span(text))); }
  void truncate(std::int64_t size) const;
  void flush() const;
  /// Fills all of `bytes`. Not in the mode Replace.
  void read_at(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  void check(bool done) const;

  Path path_;
  FileDescriptor file_;
};

/// TMPDIR, or else a folder that is on a disk.
Path temporary_folder();

/// Lasts while `file` is open, however the process ends.
struct FileLock {
  /// Locks a folder if `path` ends in a slash, or else a file, which it creates. `file` is absent,
  /// with `errno` set, if that does not open. Some network file systems have no locks, and then
  /// neither flag is set.
  explicit FileLock(const Path& path, bool waits = false, int permissions = 0666);

  FileDescriptor file;
  bool is_taken = false;
  /// Someone else holds it.
  bool is_busy = false;
};

/// All zeros, with `errno` set, for what cannot be looked at.
struct FileStatus {
  bool exists = false;
  bool is_own = false;
  bool is_regular = false;
  std::int64_t device = 0;
  std::int64_t inode = 0;
  std::int64_t size = 0;
  /// Of the last change of status, since 1970.
  std::int64_t changed_nanoseconds = 0;
};

FileStatus status_of(const Path& path);
FileStatus status_of(int descriptor);

/// For a library that closes what it is given.
int duplicate_descriptor(int descriptor);

/// Swaps two names in one step, where the file system can.
bool exchange_entries(const Path& left, const Path& right);

/// Flushes changes of names to the disk. Some network file systems cannot, which is no error.
void flush_folder(const Path& path);

/// As `make_folder`, for this user alone. Throws InputError.
void make_private_folder(const Path& path);

}  // namespace graft
