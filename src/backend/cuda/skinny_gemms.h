#pragma once

// The host's side of kernels/skinny.cu.

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// Runs as many of the first GEMMs as one launch takes, and gives their number. That is 0 unless
/// the first has few rows, and is a layer in bf16 with at most a LoRA term beside it.
std::size_t multiply_skinny(Launcher& gpu, std::span<const Gemm> gemms);

/// Whether those kernels take it as a GEMM's first term, or else as its second.
bool is_skinny_term(const Term& term, int index);

}  // namespace graft::cuda
