#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/dtype.h"

namespace graft {

using Index = std::int64_t;

struct Scales;

/// A two-dimensional view of a backend's memory. One of its strides is 1. A default one means
/// "absent" wherever an argument is optional. The data need not be aligned: files are used in
/// place. What is `constexpr` here and in the operations, a GPU's kernels may call.
struct Matrix {
  std::byte* data = nullptr;
  DType type = DType::F32;
  Index rows = 0;
  Index cols = 0;
  /// In elements.
  Index row_stride = 0;
  Index col_stride = 1;
  /// A slice of a quantised matrix may start inside a block. So its `data` stays at the start of
  /// the tensor, and this counts the values from there. It is 0 for floats.
  Index offset = 0;
  /// For the types that are not self-contained.
  const Scales* scales = nullptr;

  static constexpr Matrix dense(std::byte* data, DType type, Index rows, Index cols) {
    return {data, type, rows, cols, cols, 1};
  }
  template <class Value>
  static Matrix dense(Value* data, DType type, Index rows, Index cols) {
    return dense(static_cast<std::byte*>(static_cast<void*>(data)), type, rows, cols);
  }

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr bool row_major() const { return col_stride == 1; }
  constexpr Index size() const { return rows * cols; }

  /// How many values lie between `data` and this one.
  constexpr Index position(Index row, Index col = 0) const {
    return offset + row * row_stride + col * col_stride;
  }

  /// Only for floats: a quantised value has no address.
  constexpr std::byte* at(Index row, Index col = 0) const {
    return data + float_bytes(type, row * row_stride + col * col_stride);
  }

  /// The start of a row of an f32 matrix that we allocated ourselves.
  float* floats(Index row = 0) const { return reinterpret_cast<float*>(at(row)); }

  constexpr Matrix transposed() const {
    return {data, type, cols, rows, col_stride, row_stride, offset, scales};
  }

  /// Slices of an absent matrix are absent.
  constexpr Matrix block(Index row, Index row_count, Index col, Index col_count) const {
    if (data == nullptr) return {};
    if (is_quantized(type)) {
      return {data, type, row_count, col_count, row_stride, col_stride, position(row, col), scales};
    }
    return {at(row, col), type, row_count, col_count, row_stride, col_stride};
  }
  constexpr Matrix row_range(Index first, Index count) const {
    return block(first, count, 0, cols);
  }
  constexpr Matrix col_range(Index first, Index count) const {
    return block(0, rows, first, count);
  }
};

/// A weight, or a factor of an adapter.
struct Parameter {
  Matrix value;
  /// f32, in the layout of `value`, and added to. Absent if the parameter is frozen.
  Matrix gradient;

  bool trains() const { return static_cast<bool>(gradient); }
  Parameter transposed() const { return {value.transposed(), gradient.transposed()}; }
  Parameter row_range(Index first, Index count) const {
    return {value.row_range(first, count), gradient.row_range(first, count)};
  }
};

inline bool same_shape(const Matrix& left, const Matrix& right) {
  return left.rows == right.rows && left.cols == right.cols;
}

}  // namespace graft
