#pragma once

// Finds a grid, scale * code + shift, that lies close to one group of values. The error has many
// narrow minima, so a spread of grids is tried, four at a time in the lanes of a vector, and each
// is then moved to the least-squares line through the codes that it gave.

#include <algorithm>
#include <cmath>
#include <limits>

#include "tensor/blocks.h"

namespace graft::blocks {

using Four = float __attribute__((vector_size(16)));

inline Four four_of(float value) { return Four{value, value, value, value}; }

inline Four clamped(Four values, float min, float max) {
#if defined(__SSE__)
  // GCC would compare and blend.
  return __builtin_ia32_minps(__builtin_ia32_maxps(values, four_of(min)), four_of(max));
#else
  values = values > min ? values : four_of(min);
  return values < max ? values : four_of(max);
#endif
}

/// Zero, too, for what is so small that its reciprocal would overflow.
inline Four reciprocal_or_zero(Four values) {
  constexpr float kTiny = std::numeric_limits<float>::min();
  return ((values > kTiny) | (values < -kTiny)) ? 1 / values : Four{};
}

/// Levels are whole numbers, so all of a cell that is one half wide has the same nearest one.
template <class Block>
constexpr auto nearest_ranks() {
  std::array<std::uint8_t, 2 * (Block::kMaxCode - Block::kMinCode) + 1> ranks{};
  for (int cell = 0; cell < std::ssize(ranks); ++cell) {
    const auto distance = [&](int level) {
      const int quarters = 4 * (level - Block::kMinCode) - 2 * cell - 1;
      return quarters * quarters;
    };
    ranks[cell] = std::ranges::min_element(Block::kLevels, {}, distance) - Block::kLevels.begin();
  }
  return ranks;
}

/// The ranks of the codes nearest to `positions`, which count in steps of the grid.
template <class Block>
auto ranks_near(Four positions) {
  using Ints = int __attribute__((vector_size(16)));
  const Four offset = clamped(positions, Block::kMinCode, Block::kMaxCode) - float{Block::kMinCode};
  if constexpr (HasLevels<Block>) {
    static constexpr auto kRanks = nearest_ranks<Block>();
    const Ints cells = __builtin_convertvector(2 * offset, Ints);
    return std::array<int, 4>{kRanks[cells[0]], kRanks[cells[1]], kRanks[cells[2]],
                              kRanks[cells[3]]};
  } else {
    return __builtin_convertvector(offset + 0.5F, Ints);
  }
}

template <class Block>
Four codes_near(Four positions) {
  if constexpr (HasLevels<Block>) {
    const auto ranks = ranks_near<Block>(positions);
    const auto level = [&](int lane) { return static_cast<float>(Block::kLevels[ranks[lane]]); };
    return Four{level(0), level(1), level(2), level(3)};
  } else {
    // A float this large has no bits left for a fraction.
    constexpr float kRounder = 0x1.8p23F;
    return clamped(positions, Block::kMinCode, Block::kMaxCode) + kRounder - kRounder;
  }
}

struct Grids {
  Four scale{};
  Four shift{};
  Four error = four_of(std::numeric_limits<float>::infinity());

  void keep_better(const Grids& other) {
    const auto better = other.error < error;
    scale = better ? other.scale : scale;
    shift = better ? other.shift : shift;
    error = better ? other.error : error;
  }

  int best_lane() const {
    int best = 0;
    for (int lane = 1; lane < 4; ++lane) best = error[lane] < error[best] ? lane : best;
    return best;
  }
};

struct Grid {
  float scale = 0;
  float shift = 0;
};

template <class Block>
class Group {
 public:
  explicit Group(const float* values) : values_(values) {}

  /// The squared error of each grid as it is.
  Four errors(Four scale, Four shift) const {
    Four sum{};
    for_each_miss(scale, shift, [&](Four /*code*/, Four miss) { sum += miss * miss; });
    return sum;
  }

  /// The value furthest from zero, and the first such.
  float extreme() const {
    const auto [min, max] = range();
    return max > -min ? max : min;
  }

  Grid search() const {
    Grids best;
    if constexpr (Block::kShifted) {
      auto [min, max] = range();
      if (kShiftsOnlyDown) min = std::min(min, 0.0F);
      // Each end of the values lies this many steps outside the grid. Whole numbers are among them,
      // so that values which already lie on a grid find it again.
      const Four below = {0, 0.35F, -0.35F, Block::kMaxCode > 3 ? -1 : 0.7F};
      for (int round = 0; round < kRounds; ++round) {
        const Four scale = (max - min) / (below + below[round] + float{Block::kMaxCode});
        const Four shift = min + below * scale;
        best.keep_better(refitted(scale, kShiftsOnlyDown ? at_most_zero(shift) : shift));
      }
    } else {
      // There are more codes below zero than above, so the extreme goes there.
      const float value = extreme();
      for (int round = 0; round < kRounds; ++round) {
        const Four steps = Four{0, 1, 2, 3} + static_cast<float>(4 * round - kStepsOutside);
        best.keep_better(refitted(value / (float{Block::kMinCode} + kStep * steps), Four{}));
      }
    }
    if (Block::kGroups > 1 || HasLevels<Block>) best.keep_better(refitted(best.scale, best.shift));
    const int lane = best.best_lane();
    return {best.scale[lane], best.shift[lane]};
  }

 private:
  static constexpr float kCount = Block::kGroup;
  /// The blocks of 256 values subtract a shift that has no sign.
  static constexpr bool kShiftsOnlyDown = Block::kGroups > 1;
  /// Plain rounding, which the oldest types are usually made with, is quick and easy to beat.
  static constexpr int kRounds = Block::kGroups > 1 || HasLevels<Block> ? 4 : 1;
  static constexpr float kStep = HasLevels<Block> ? 4 : Block::kMinCode < -4 ? 0.5F : 0.125F;
  static constexpr int kStepsOutside = kRounds == 1 ? 1 : Block::kMinCode == -32 ? 2 : 6;

  static Four at_most_zero(Four values) { return values < 0 ? values : Four{}; }

  std::pair<float, float> range() const {
    float min = values_[0];
    float max = min;
    for (int i = 1; i < Block::kGroup; ++i) {
      min = std::min(min, values_[i]);
      max = std::max(max, values_[i]);
    }
    return {min, max};
  }

  template <class Body>
  void for_each_miss(Four scale, Four shift, const Body& body) const {
    const Four inverse = reciprocal_or_zero(scale);
    for (int i = 0; i < Block::kGroup; ++i) {
      const Four value = Block::kShifted ? values_[i] - shift : four_of(values_[i]);
      const Four code = codes_near<Block>(value * inverse);
      body(code, value - scale * code);
    }
  }

  /// Regresses the misses on the codes. They are small, so the sums lose no precision.
  Grids refitted(Four scale, Four shift) const {
    Four codes{};
    Four misses{};
    Four code_squares{};
    Four products{};
    Four error{};
    for_each_miss(scale, shift, [&](Four code, Four miss) {
      codes += code;
      misses += miss;
      code_squares += code * code;
      products += code * miss;
      error += miss * miss;
    });
    Four slope = products * reciprocal_or_zero(code_squares);
    Four lift{};
    if constexpr (Block::kShifted) {
      const Four free_slope = (kCount * products - codes * misses) *
                              reciprocal_or_zero(kCount * code_squares - codes * codes);
      const Four free_lift = (misses - free_slope * codes) / kCount;
      const auto allowed = (kShiftsOnlyDown ? shift + free_lift : Four{}) <= 0;
      slope = allowed ? free_slope : slope;
      lift = allowed ? free_lift : lift;
    }
    return {scale + slope, shift + lift, error - slope * products - lift * misses};
  }

  const float* values_;
};

}  // namespace graft::blocks
