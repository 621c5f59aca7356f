#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "tensor/stored_tensor.h"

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

/// The values of FP4's codes: a sign, two bits of exponent and one of mantissa.
inline constexpr std::array<float, 16> kFp4Levels = {0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,
                                                     4.0F,  6.0F,  -0.0F, -0.5F, -1.0F, -1.5F,
                                                     -2.0F, -3.0F, -4.0F, -6.0F};
inline constexpr Index kFp4Tile = 32;

/// 2^(exponent - 127). E8M0 has no zero, and its largest byte is NaN.
constexpr float e8m0_to_f32(std::byte exponent) {
  const auto bits = std::to_integer<std::uint32_t>(exponent);
  return std::bit_cast<float>(bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0U));
}

/// E4M3 has no infinity, and one NaN of each sign. Otherwise it is f16 with another bias.
constexpr float e4m3_to_f32(std::byte value) {
  const auto code = std::to_integer<unsigned>(value);
  if ((code & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return 256 * f16_to_f32(static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7));
}

/// The factors of an FP8, NF4 or FP4 tensor, in memory that something else owns. The tensor is
/// cut into tiles, the last of which may be cut short, and each has one factor.
struct Scales {
  /// NF4 ignores rows: it takes the whole tensor for one. Its tiles hold whole bytes.
  Index row_length = 0;
  Index tile_rows = 1;
  Index tile_cols = 0;
  /// Row by row, one float for each tile or, with `codes`, for each `codes_per_factor` tiles.
  DType type = DType::F32;
  const std::byte* factors = nullptr;

  /// Double quantisation: a tile has a byte, which picks one of 256 f32 `levels`. Its scale is
  /// level * factor + shift.
  const std::byte* codes = nullptr;
  const std::byte* levels = nullptr;
  Index codes_per_factor = 0;
  float shift = 0;

  /// FP4 has an E8M0 byte for each tile in place of `factors`. Its rows are whole tiles.
  const std::byte* exponents = nullptr;

  /// For some rows of a tensor: how many of its values lie before their first byte, and how many
  /// more in that byte.
  Index origin = 0;
  Index lead = 0;
};

/// The size of a tensor with its scales.
Index total_bytes(const StoredTensor& tensor);

/// Writes rows of an FP4 tensor as GGUF's MXFP4 blocks, which hold the same bits in another order.
void repack_as_mxfp4(const StoredTensor& tensor, Index first_row, Index rows, std::byte* to);

/// Walks consecutive values of a tensor, one stretch with a common scale at a time.
class Stretches {
 public:
  constexpr Stretches(const Scales& scales, Index position, Index count)
      : scales_(scales), position_(scales.origin + position), count_(count) {}

  /// Moves to the first stretch, or the next. False if there is none.
  constexpr bool next() {
    first_ = end_;
    if (first_ == count_) return false;
    Index tile_end = first_ + scales_.tile_cols;
    if (first_ == row_end_) {
      const Index row = quotient(position_ + first_, scales_.row_length);
      const Index col = position_ + first_ - row * scales_.row_length;
      const Index across = quotient(col, scales_.tile_cols);
      const Index tiles_per_row = quotient(scales_.row_length - 1, scales_.tile_cols) + 1;
      tile_ = quotient(row, scales_.tile_rows) * tiles_per_row + across;
      tile_end -= col - across * scales_.tile_cols;
      row_end_ = first_ + scales_.row_length - col;
    } else {
      ++tile_;
    }
    end_ = std::min(std::min(tile_end, row_end_), count_);
    return true;
  }

  /// Counted from `position`.
  constexpr Index first() const { return first_; }
  constexpr Index end() const { return end_; }
  constexpr Index tile() const { return tile_; }

  float scale() const {
    if (scales_.exponents != nullptr) return e8m0_to_f32(scales_.exponents[tile_]);
    if (scales_.codes == nullptr) return float_at(scales_.type, scales_.factors, tile_);
    const auto code = std::to_integer<Index>(scales_.codes[tile_]);
    const float factor =
        float_at(scales_.type, scales_.factors, quotient(tile_, scales_.codes_per_factor));
    return float_at(DType::F32, scales_.levels, code) * factor + scales_.shift;
  }

  /// A division takes longer than decoding a tile, and most divisors are powers of two.
  static constexpr Index quotient(Index value, Index divisor) {
    if ((divisor & (divisor - 1)) == 0) {
      // A float's exponent is the logarithm. nvcc has no countr_zero for a GPU.
      return value >> ((std::bit_cast<std::uint32_t>(static_cast<float>(divisor)) >> 23) - 127);
    }
    return value < divisor ? 0 : value / divisor;
  }

 private:
  static float float_at(DType type, const std::byte* values, Index index) {
    const std::byte* stored = values + float_bytes(type, index);
    if (type == DType::F32) {
      float value = 0;
      std::memcpy(&value, stored, sizeof value);
      return value;
    }
    std::uint16_t bits = 0;
    std::memcpy(&bits, stored, sizeof bits);
    return type == DType::F16 ? f16_to_f32(bits) : bf16_to_f32(bits);
  }

  const Scales& scales_;
  Index position_;
  Index count_;
  Index first_ = 0;
  Index end_ = 0;
  Index row_end_ = 0;
  Index tile_ = 0;
};

}  // namespace graft
