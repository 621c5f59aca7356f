#pragma once

#include <optional>
#include <string>
#include <vector>

#include "platform/file.h"

namespace graft::server {

/// The folder that a running server or store may read adapters from, and no other.
class AdapterFolder {
 public:
  enum class Use : std::uint8_t { Server, Store };

  /// A server's empty `root` holds nothing. Throws InputError if it is no folder.
  explicit AdapterFolder(const Path& root, Use use = Use::Server);

  /// Of its PEFT folders and, without their ending, its GGUF files. Sorted.
  std::vector<std::string> names() const;
  std::optional<Path> find(std::string_view name) const;

  /// `path` without symbolic links, where a relative one starts at the root. Throws InputError if
  /// it is missing, or if it or an entry of it lies outside or is neither a file nor a folder.
  Path resolve(const Path& path) const;

 private:
  [[noreturn]] void refuse_outside(const Path& path) const;
  bool holds(const Path& resolved) const;
  void check_entries(const Path& folder, const Path& given) const;

  /// What messages call it.
  std::string title_;
  Path root_;
};

}  // namespace graft::server
