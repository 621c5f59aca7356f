#pragma once

// GEMMs of many rows, rounded to int8, with GGUF's blocks. A panel of the weights is unpacked
// one step at a time, stays in the first cache, and meets every strip of rows there.

#include "backend/cpu/isa.h"
#include "platform/arithmetic.h"
#include "tensor/matrix.h"

namespace graft::cpu {

inline constexpr Index kInt8PanelCols = 64;
inline constexpr Index kInt8StripRows = 4;
/// Along the summed axis: whole blocks of every type.
inline constexpr Index kInt8Step = 256;

/// Rounded activations: [step][strip][group of the weights][row of the strip].
struct Int8Strips {
  std::byte* data = nullptr;
  Index strips = 0;
  /// Of one strip in one step.
  Index cell_bytes = 0;

  Index bytes(Index depth) const { return ceil_div(depth, kInt8Step) * strips * cell_bytes; }
  std::byte* cell(Index step, Index strip) const {
    return data + (step * strips + strip) * cell_bytes;
  }
};

/// For one type of weights.
struct Int8Tiles {
  Index cell_bytes = 0;
  /// Fills one strip of `to` from its rows of the row-major `a`.
  void (*round)(const Matrix& a, Index strip, const Int8Strips& to) = nullptr;
  /// sums += a b, from `first_strip` on. `b` is column-major, starts with a block and is at most a
  /// panel wide. `sums` has room for whole strips, and its rows are one panel apart.
  void (*multiply)(const Int8Strips& a, Index first_strip, const Matrix& b,
                   const Matrix& sums) = nullptr;

  explicit operator bool() const { return multiply != nullptr; }
};

/// Empty where integers would be no quicker than floats.
Int8Tiles int8_tiles(Isa isa, DType weights);

}  // namespace graft::cpu
