#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace graft {

using Path = std::filesystem::path;

/// The folder that holds `path`, which is "." for a bare name.
Path folder_of(const Path& path);

/// Owns an open file descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int descriptor) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept;
  FileDescriptor& operator=(FileDescriptor&& other) noexcept;
  ~FileDescriptor();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// The system's words for the current `errno`.
std::string errno_text();

/// Throws InputError if `path` is missing, unreadable or a folder.
FileDescriptor open_for_reading(const Path& path);

/// Writes all of `bytes`, or throws an error that names `path` and the cause.
void write_all(const FileDescriptor& file, std::span<const std::byte> bytes, const Path& path);

/// The whole of a small file. One larger than `max_bytes` is refused.
std::string read_file(const Path& path, std::size_t max_bytes);

/// A copy is for a file that may be rewritten while it is in use, as an adapter's is by its
/// trainer.
enum class FileAccess { InPlace, Copy };

/// A file mapped read-only. Its bytes keep their address when the object moves.
class MappedFile {
 public:
  explicit MappedFile(const Path& path, FileAccess access = FileAccess::InPlace);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  /// The pages that have been read stop counting as this process's. Their contents stay.
  void release_pages() const;

 private:
  std::span<const std::byte> bytes_;
  FileAccess access_;
};

/// A file that appears under its name whole or not at all. Without `commit`, nothing is left.
class AtomicFile {
 public:
  /// Until `commit`, a named draft shows in its folder. An unnamed one does not outlive even a
  /// killed process, on file systems that have such files.
  enum class Draft { Named, Unnamed };

  explicit AtomicFile(Path path, Draft draft = Draft::Named);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  /// Flushes to the disk, then renames over the target.
  void commit();

  /// What an unfinished file's name ends in. Only a killed process leaves one.
  static constexpr std::string_view kSuffix = ".partial";

 private:
  Path path_;
  Path temporary_;
  FileDescriptor file_;
  bool is_unnamed_;
};

void write_file_atomically(const Path& path, std::string_view text);

/// Renames a file or folder, and flushes the change of name to the disk.
void rename_durably(const Path& from, const Path& to);

/// Creates a folder and its parents, if they are missing.
void make_folder(const Path& path);

}  // namespace graft
