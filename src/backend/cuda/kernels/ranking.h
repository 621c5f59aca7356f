#pragma once

// Choosing the largest of many values, by one warp.

#include "backend/cuda/kernels/values.h"

namespace graft::cuda {

/// Integers in the order of the floats. NaN ranks with -infinity, and 0 is below all.
__device__ inline std::uint32_t rank_of(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(fmaxf(value, -INFINITY) + 0.0F);
  return bits >> 31 == 0 ? bits | 0x80000000 : ~bits;
}

/// Finds the `wanted` highest of `count` ranks, with ties going to the earlier. For each run of 32
/// places in turn, all lanes call `visit(their place, the mask of the lanes that are chosen)`.
template <class Rank, class Visit>
__device__ inline void for_best(Index count, Index wanted, const Rank& rank, const Visit& visit) {
  const auto count_from = [&](std::uint32_t bar) {
    unsigned own = 0;
    for (Index place = lane(); place < count; place += kWarp) own += rank(place) >= bar ? 1 : 0;
    return Index{__reduce_add_sync(kAllLanes, own)};
  };
  // Bit by bit, the highest bar that enough ranks reach.
  std::uint32_t bar = 0;
  Index above = 0;
  for (std::uint32_t bit = 0x80000000; bit != 0 && wanted < count; bit >>= 1) {
    const Index reaching = count_from(bar | bit);
    if (reaching >= wanted) {
      bar |= bit;
    } else {
      above = reaching;
    }
  }
  Index ties_left = wanted - above;
  for (Index first = 0; first < count; first += kWarp) {
    const Index place = first + lane();
    const std::uint32_t own = place < count ? rank(place) : 0;
    const bool ties = place < count && own == bar;
    const unsigned tied = __ballot_sync(kAllLanes, ties);
    visit(place, __ballot_sync(kAllLanes, own > bar || (ties && lanes_before(tied) < ties_left)));
    ties_left -= __popc(tied);
  }
}

__device__ inline bool has_own_lane(unsigned mask) { return (mask >> lane() & 1) != 0; }

}  // namespace graft::cuda
