#pragma once

#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu {

/// Runs one update on the calling thread, in `low_rank_bytes` of memory.
using LowRankKernel = void (*)(const LowRankUpdate& update, float* memory);

inline Index low_rank_bytes(const LowRankUpdate& update) {
  return storage_bytes(DType::F32, round_up(update.x.cols, 16) + round_up(update.a.rows, 16));
}

LowRankKernel low_rank_kernel(Isa isa);

}  // namespace graft::cpu
