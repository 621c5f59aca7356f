#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tensor/dtype.h"

namespace graft {

/// A tensor type as GGUF numbers it.
struct GgufTensorType {
  std::uint32_t id = 0;
  std::string_view name;
  std::int64_t block_values = 1;
  std::int64_t block_bytes = 0;
  /// Empty for one that Graft can name and skip, but not decode.
  std::optional<DType> type;
};

/// Both give null if there is none.
const GgufTensorType* find_gguf_type(std::uint32_t id);
const GgufTensorType* find_gguf_type(DType type);

}  // namespace graft
