#pragma once

#include <span>
#include <vector>

#include "base/file.h"
#include "tensor/matrix.h"

// Where an export goes: what may be replaced, and how the result appears whole or not at all.
namespace graft {

/// Throws InputError if `path` cannot become a file, would replace one of `inputs` (files, or
/// folders that stand for a model's or an adapter's files), or exists without `overwrite`.
void check_output_file(const Path& path, std::span<const Path> inputs, bool overwrite);

/// The same for a model's folder, which may exist if it is empty.
void check_output_folder(const Path& path, std::span<const Path> inputs, bool overwrite);

/// Throws Error if the disk of `folder` has no room for `bytes`.
void check_free_space(const Path& folder, Index bytes);

// Apart from the classes of base/staged_folder.h.
inline namespace for_export {

/// Makes a folder and its missing parents, and in the end removes those of them that stayed empty.
class MadeFolders {
 public:
  explicit MadeFolders(const Path& folder);
  MadeFolders(const MadeFolders&) = delete;
  MadeFolders& operator=(const MadeFolders&) = delete;
  ~MadeFolders();

 private:
  void remove_empty() const;

  /// Deepest first.
  std::vector<Path> made_;
};

/// A model's folder, filled under another name. Without `commit`, nothing is left.
class StagedFolder {
 public:
  explicit StagedFolder(const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  const Path& path() const { return path_; }

  /// In a target that exists, the files of an earlier model go and all others stay.
  void commit();

 private:
  Path target_;
  /// A folder that exists may be a mount point, so it is filled from within.
  bool in_place_;
  Path path_;
  MadeFolders parents_;
  FileDescriptor lock_;
};

}  // namespace for_export
}  // namespace graft
