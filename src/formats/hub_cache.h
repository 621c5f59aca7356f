#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "formats/hub_listing.h"
#include "formats/hub_repository.h"
#include "graft/reporter.h"
#include "platform/open_file.h"

namespace graft {

/// One repository's part of the cache that huggingface_hub also uses. Commits, names and hashes
/// must have been checked before they come here, since they become paths.
class HubCache {
 public:
  HubCache(const Path& root, const HubRepository& repository);

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path listing(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }
  Path blob(const HubFile& file) const { return folder_ / "blobs" / file.etag(); }

  /// The commit that the repository's branch had when it was last fetched.
  std::optional<std::string> branch_commit() const;
  void set_branch_commit(const std::string& commit) const;

  /// What the blob lacks, counting an unfinished download.
  std::uint64_t bytes_to_download(const HubFile& file) const;

  /// Waits until no other process is writing the blob. Closing the result releases it.
  FileDescriptor lock(const HubFile& file, Reporter& reporter) const;

  /// Gives a finished blob its name in a snapshot.
  void link(const HubFile& file, const Path& name) const;

 private:
  Path folder_;
  Path locks_;
  Path branch_;
};

/// Whether `path` exists and has the size of `file`.
bool holds(const Path& path, const HubFile& file);

/// A blob being downloaded. What was written stays on the disk for the next attempt, or process.
class PartialBlob {
 public:
  PartialBlob(Path blob, HubFile file);

  std::uint64_t size() const { return file_.size(); }

  /// Discards whatever lies from `position` on, and appends `bytes`.
  void write(std::uint64_t position, std::span<const std::byte> bytes);

  /// Renames the file to the blob if its hash is right. Otherwise empties it and returns false.
  bool finish();

 private:
  std::string hash() const;

  Path blob_;
  Path path_;
  HubFile expected_;
  OpenFile file_;
};

}  // namespace graft
