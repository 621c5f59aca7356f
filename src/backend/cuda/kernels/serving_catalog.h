#pragma once

// The part of catalog.h that only generation uses.

#include "backend/operations.h"

namespace graft::cuda {

struct LowRankWork {
  std::span<const LowRankUpdate> updates;
  Matrix inner;  // [updates * kMostRows, the largest rank], f32
};

// clang-format off
#define GRAFT_SERVING_KERNELS(X) \
  X(low_rank_down, LowRankWork) X(low_rank_up, LowRankWork)
// clang-format on

}  // namespace graft::cuda
