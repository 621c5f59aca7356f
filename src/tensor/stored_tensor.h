#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensor/matrix.h"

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
  /// For the types that are not self-contained.
  std::shared_ptr<const Scales> scales;

  static StoredTensor of(std::span<const float> values, Shape shape);

  /// Whether `bytes` alone give the values.
  bool self_contained() const { return is_self_contained(type); }

  /// Rows run along the last axis, so a vector is one row.
  Index row_length() const { return shape.empty() ? 1 : shape.back(); }
  Index row_count() const;

  /// Rows `first` to `first + count` as a matrix of their own, in the same memory.
  StoredTensor row_range(Index first, Index count) const;

  /// A view for reading only. The tensor, or a copy of it, must outlive the view.
  Matrix matrix() const;

  void decode_rows(Index first_row, std::span<float> whole_rows) const;
  std::vector<float> to_f32() const;
};

}  // namespace graft
