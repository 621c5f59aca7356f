#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "platform/file.h"

// What the hub says a repository holds, and the copy of that which the cache keeps.
namespace graft {

struct HubFile {
  std::uint64_t size = 0;
  /// Git's SHA-1 of the file or, for a large file, of the pointer to it.
  std::string git_hash;
  /// These two are empty except for large files.
  std::string sha256;
  std::string xet_hash;

  /// The hash that the content must have, which also names it in the cache.
  const std::string& etag() const { return sha256.empty() ? git_hash : sha256; }
  bool has_valid_hash() const;
};

/// The files of one commit, by relative name. Names and hashes are as the server gave them.
using HubListing = std::map<std::string, HubFile>;

bool is_commit(std::string_view text);

/// These read the answers of the `revision` and `tree` routes, and throw Error for any other text.
std::string parse_commit(std::string_view answer, const std::string& url);
HubListing parse_listing(std::string_view answer, const std::string& url);

/// In huggingface_hub's format. A file that is missing or damaged gives nothing.
std::optional<HubListing> read_listing(const Path& file);
void write_listing(const Path& file, const HubListing& listing);

}  // namespace graft
