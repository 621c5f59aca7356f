#pragma once

#include "server/adapters/served_adapter.h"

namespace graft::server {

/// A name's last published version. Its file is a line of JSON with the manifest, padded to the
/// tensors' alignment, and then the image.
struct Publication {
  std::string name;
  std::shared_ptr<const PulledAdapter> adapter;
  /// Of the pinned adapter whose name it took, if any.
  Digest pinned{};

  /// Both throw InputError for damage. The image points into `bytes`, which `owner` keeps alive.
  static Publication read(const Path& file);
  static Publication parse(std::span<const std::byte> bytes,
                           const std::shared_ptr<const void>& owner);

  /// The file stays as it was unless the new one is whole.
  void write(const Path& file) const;
};

}  // namespace graft::server
