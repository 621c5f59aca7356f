#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/gguf_types.h"
#include "graft/gguf.h"
#include "tensor/stored_tensor.h"

namespace graft {

struct GgufEntry {
  std::string name;
  const GgufTensorType* type = nullptr;
  /// Row-major.
  Shape shape;
  std::span<const std::byte> bytes;
};

struct GgufHeader {
  GgufMetadata metadata;
  /// Each lies inside the file and apart from the others.
  std::vector<GgufEntry> tensors;
};

/// Reads the front of one file, which messages call `source`. Time and memory are bounded by the
/// limits in gguf.h, whatever counts the file claims.
GgufHeader parse_gguf_header(std::span<const std::byte> file, const std::string& source);

}  // namespace graft
