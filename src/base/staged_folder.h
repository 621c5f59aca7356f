#pragma once

#include <functional>
#include <string>
#include <vector>

#include "platform/file.h"

// Replaces several entries of a folder in one step, whenever the process may die.
//
// The folder itself and its other entries are not touched, so it may be a mount point, the current
// directory, locked, or on NFS. For a moment, each name that changes is a link through one hidden
// link, which a single rename turns from the old entries to the new. A process that is killed just
// then leaves those links, which any program can read, until the folder is next settled.
namespace graft {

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

/// New entries for `target`, which need not exist. Without `commit`, nothing is left.
class StagedFolder {
 public:
  /// It settles the folder that it works in.
  explicit StagedFolder(const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  /// An empty folder on the target's file system, to write or move files and subfolders into.
  const Path& path() const { return path_; }

  /// Each staged entry replaces the target's of that name, a subfolder as a whole. In the same
  /// step, the entries go for whose name `is_outdated` holds. An error leaves one whole set too.
  ///
  /// Where there are no links, as on FAT, the largest file leaves first and comes last, so that a
  /// mix of two models never opens. Settling then brings back one of the two.
  void commit(const std::function<bool(const std::string& name)>& is_outdated = {});

 private:
  Path target_;
  bool in_place_;
  MadeFolders parents_;
  /// The hidden folder that holds `path_`.
  Path work_;
  Path path_;
  FileDescriptor lock_;
};

/// Whether this is a StagedFolder's hidden folder. Only `settle_folder` may remove one.
bool is_staging(const Path& path);

/// Clears up after killed processes that staged entries in `folder`. What a reader finds there
/// stays the same, in plain files again.
void settle_folder(const Path& folder);

}  // namespace graft
