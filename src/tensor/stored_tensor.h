#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tensor/dtype.h"

namespace graft {

using Shape = std::vector<std::int64_t>;

std::int64_t element_count(const Shape& shape);

/// "[576, 1536]", for messages.
std::string format_shape(const Shape& shape);

/// A row-major tensor in host memory that something else owns, such as a mapped file.
struct StoredTensor {
  DType type = DType::F32;
  Shape shape;
  std::span<const std::byte> bytes;

  static StoredTensor of(std::span<const float> values, Shape shape);

  std::vector<float> to_f32() const;
};

}  // namespace graft
