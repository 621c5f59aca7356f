#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace graft::server {

/// Throws InputError unless `name` can be a model's in a request.
void check_adapter_name(std::string_view name);

/// The folder that a running server may read adapters from, and no other.
class AdapterFolder {
 public:
  /// An empty `root` holds nothing. Throws InputError if it is no folder.
  explicit AdapterFolder(const Path& root);

  /// Of its PEFT folders and, without their ending, its GGUF files. Sorted.
  std::vector<std::string> names() const;
  std::optional<Path> find(std::string_view name) const;

  /// `path` without symbolic links, where a relative one starts at the root. Throws InputError if
  /// it is missing, or if it or an entry of it lies outside or is neither a file nor a folder.
  Path resolve(const Path& path) const;

 private:
  bool holds(const Path& resolved) const;
  void check_entries(const Path& folder, const Path& given) const;

  Path root_;
};

}  // namespace graft::server
