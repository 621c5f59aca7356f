#pragma once

#include <array>
#include <cstring>

#include "tensor/matrix.h"

namespace graft {

/// The values of NF4's codes: quantiles of the normal distribution, scaled to [-1, 1].
inline constexpr std::array<float, 16> kNf4Levels = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

/// The factors of an FP8 or NF4 tensor, in host memory that something else owns. The tensor is cut
/// into tiles, the last of which may be cut short, and each has one factor.
struct Scales {
  /// NF4 ignores rows: it takes the whole tensor for one.
  Index row_length = 0;
  Index tile_rows = 1;
  Index tile_cols = 0;
  /// One float for each tile or, with `codes`, for each `codes_per_factor` tiles.
  DType type = DType::F32;
  const std::byte* factors = nullptr;

  /// Double quantisation: a tile has a byte, which picks one of 256 f32 `levels`. Its scale is
  /// level * factor + shift.
  const std::byte* codes = nullptr;
  const std::byte* levels = nullptr;
  Index codes_per_factor = 0;
  float shift = 0;

  /// Tiles count along the rows.
  float of_tile(Index tile) const {
    if (codes == nullptr) return float_at(type, factors, tile);
    const float level = float_at(DType::F32, levels, std::to_integer<Index>(codes[tile]));
    return level * float_at(type, factors, tile / codes_per_factor) + shift;
  }

  /// Calls `body(done, count, scale)` for each stretch of values that share a scale, among the
  /// `total` that start at `position`.
  template <class Body>
  void for_stretches(Index position, Index total, const Body& body) const {
    const Index tiles_per_row = (row_length + tile_cols - 1) / tile_cols;
    for (Index done = 0; done < total;) {
      const Index col = (position + done) % row_length;
      const Index row_end = done + row_length - col < total ? done + row_length - col : total;
      Index tile = (position + done) / row_length / tile_rows * tiles_per_row + col / tile_cols;
      for (Index count = tile_cols - col % tile_cols; done < row_end; count = tile_cols) {
        if (count > row_end - done) count = row_end - done;
        body(done, count, of_tile(tile++));
        done += count;
      }
    }
  }

 private:
  static float float_at(DType stored, const std::byte* values, Index index) {
    float value = 0;
    if (stored == DType::F32) {
      std::memcpy(&value, values + float_bytes(stored, index), sizeof value);
    } else {
      decode_values(stored, values + float_bytes(stored, index), std::span(&value, 1));
    }
    return value;
  }
};

}  // namespace graft
