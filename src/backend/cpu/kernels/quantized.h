#pragma once

#include <cstdint>

#include "backend/cpu/isa.h"
#include "tensor/matrix.h"

namespace graft::cpu {

/// Values are decoded this many at a time, and activations share a scale in runs of this length.
inline constexpr Index kPiece = 32;

/// Rows of activations, rounded to int8, for a GEMM with one type of weights.
struct Int8Rows {
  Index rows = 0;
  /// Whole blocks of the weights.
  Index depth = 0;
  /// From -127 to 127.
  std::int8_t* codes = nullptr;
  /// For each of the weights' groups: the activations' scale, and their sum after rounding.
  float* scales = nullptr;
  float* sums = nullptr;
};

struct QuantizedKernels {
  /// From a row-major quantised matrix to f32. It writes whole pieces, so `to` needs `kPiece` spare
  /// values before and after each row.
  void (*decode)(const Matrix& from, const Matrix& to);
  /// Fills `to` from a row-major `a`, for weights with groups of `group` values.
  void (*round_to_int8)(const Matrix& a, Index group, const Int8Rows& to);
  /// sums += a b, for a column-major `b` of a self-contained type that starts with a block.
  void (*add_int8_dots)(const Int8Rows& a, const Matrix& b, const Matrix& sums);
};

QuantizedKernels quantized_kernels(Isa isa);

}  // namespace graft::cpu
