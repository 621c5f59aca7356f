#include "tensor/encode.h"

#include <cstring>

#include "tensor/grid_search.h"

namespace graft {
namespace blocks {
namespace {

[[noreturn]] void fail_too_large(DType type) {
  fail_input("a weight is too large for {}; use a float type", dtype_name(type));
}

Half checked_half(DType type, float value) {
  const Half half = Half::of(value);
  if (!std::isfinite(half.get())) fail_too_large(type);
  return half;
}

// The smallest f16 are far apart. One that falls short would clip the largest values, or all.
Half covering_half(DType type, float value) {
  const Half nearest = checked_half(type, value);
  if (std::fabs(nearest.get()) >= 0.98F * std::fabs(value)) return nearest;
  return std::bit_cast<Half>(static_cast<std::uint16_t>(std::bit_cast<std::uint16_t>(nearest) + 1));
}

/// Rounds the values to the grids that `block` already holds.
template <class Block>
void put_codes(const float* values, Block& block) {
  std::array<int, Block::kValues> ranks;
  for (int group = 0; group < Block::kGroups; ++group) {
    const Four inverse = reciprocal_or_zero(four_of(block.scale(group)));
    float shift = 0;
    if constexpr (Block::kShifted) shift = block.shift(group);
    for (int i = group * Block::kGroup; i < (group + 1) * Block::kGroup; i += 4) {
      Four four;
      std::memcpy(&four, values + i, sizeof four);
      const auto near = ranks_near<Block>((four - shift) * inverse);
      std::memcpy(&ranks[i], &near, sizeof near);
    }
  }
  block.low.put_all(ranks.data(), 0);
  if constexpr (HasHighBits<Block>) block.high.put_all(ranks.data(), decltype(block.low)::kBits);
}

void encode(const float* values, Q8Zero& block) {
  const float scale = std::fabs(Group<Q8Zero>(values).extreme()) / 127;
  block.unit = checked_half(DType::Q8_0, scale);
  const float inverse = 1 / scale;
  if (!std::isfinite(inverse)) return;
  for (int i = 0; i < Q8Zero::kValues; ++i) {
    // Halves round away from zero.
    const int halves = static_cast<int>(2 * (values[i] * inverse));
    block.codes[i] = halves - halves / 2;
  }
}

void encode(const float* values, MxFp4& block) {
  const Group<MxFp4> group(values);
  // With this exponent the extreme has a code from 8 up to 16, where the last level is 12.
  const int natural =
      static_cast<int>(std::bit_cast<std::uint32_t>(group.extreme()) >> 23 & 255) - 2;
  const auto exponent = [&](int lane) {
    return std::max(natural + std::array{0, 1, -1, 2}[lane], 0);
  };
  Grids grids;
  for (int lane = 0; lane < 4; ++lane) {
    block.exponent = exponent(lane);
    grids.scale[lane] = block.scale(0);
  }
  grids.error = group.errors(grids.scale, Four{});
  block.exponent = exponent(grids.best_lane());
  put_codes(values, block);
}

template <class Block>
  requires(Block::kGroups == 1)
void encode(const float* values, Block& block) {
  const Grid grid = Group<Block>(values).search();
  block.unit = covering_half(Block::kType, grid.scale);
  if constexpr (Block::kShifted) block.shift_unit = checked_half(Block::kType, grid.shift);
  put_codes(values, block);
}

/// The allowed multiples of `unit` that lie `steps` from the last one below `wanted`.
template <class Block>
Four multiples_near(float wanted, float unit, Four steps) {
  constexpr int kFurthest = Block::kMultiples;
  const float below = unit == 0 ? 0 : std::floor(wanted / unit);
  return clamped(below + steps, std::min(kFurthest, 0), kFurthest < 0 ? -kFurthest - 1 : kFurthest);
}

// The nearest multiples are often not the best ones, so their neighbours are measured too.
template <class Block>
void put_multiples(const float* values, int group, const Grid& wanted, Block& block) {
  const Group<Block> own(values + group * Block::kGroup);
  const float unit = block.unit.get();
  Grids best;
  if constexpr (Block::kShifted) {
    const float shift_unit = block.shift_unit.get();
    const Four lifts = multiples_near<Block>(-wanted.shift, shift_unit, Four{0, 1, -1, 2});
    for (const float step : {0.0F, 1.0F}) {
      const Four multiple = multiples_near<Block>(wanted.scale, unit, four_of(step));
      best.keep_better({multiple, lifts, own.errors(unit * multiple, -shift_unit * lifts)});
    }
    block.put_shift_multiple(group, static_cast<int>(best.shift[best.best_lane()]));
  } else {
    best.scale = multiples_near<Block>(wanted.scale, unit, Four{0, 1, -1, 2});
    best.error = own.errors(unit * best.scale, Four{});
  }
  block.put_multiple(group, static_cast<int>(best.scale[best.best_lane()]));
}

template <class Block>
  requires(Block::kGroups > 1)
void encode(const float* values, Block& block) {
  std::array<Grid, Block::kGroups> grids;
  Grid furthest;
  for (int group = 0; group < Block::kGroups; ++group) {
    const Grid grid = grids[group] = Group<Block>(values + group * Block::kGroup).search();
    if (std::fabs(grid.scale) > std::fabs(furthest.scale)) furthest.scale = grid.scale;
    furthest.shift = std::min(furthest.shift, grid.shift);
  }
  block.unit = covering_half(Block::kType, furthest.scale / Block::kMultiples);
  if constexpr (Block::kShifted) {
    block.shift_unit = covering_half(Block::kType, std::fabs(furthest.shift) / Block::kMultiples);
  }
  for (int group = 0; group < Block::kGroups; ++group) {
    put_multiples(values, group, grids[group], block);
  }
  put_codes(values, block);
}

}  // namespace
}  // namespace blocks

void check_quantizable(DType type, std::span<const float> values) {
  // Without their sign, floats order as their bits do, with infinity and NaN last.
  std::uint32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(std::fabs(value)));
  }
  if (!std::isfinite(std::bit_cast<float>(largest))) {
    fail_input(
        "a weight is infinite or not a number, which {} cannot hold; check the model's files",
        dtype_name(type));
  }
  if (std::bit_cast<float>(largest) > 1e15F) blocks::fail_too_large(type);
}

void encode_blocks(DType type, std::span<const float> values, std::byte* stored) {
  ensure(std::ssize(values) % block_values(type) == 0, "to encode whole blocks");
  check_quantizable(type, values);
  blocks::with_layout(type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
    for (std::size_t at = 0; at < values.size(); at += Block::kValues, stored += sizeof(Block)) {
      Block block{};
      blocks::encode(&values[at], block);
      std::memcpy(stored, &block, sizeof block);
    }
  });
}

}  // namespace graft
