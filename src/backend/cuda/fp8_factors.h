#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// A factor as the tensor cores take FP8: a line along the sum for each of the output's rows, or
/// for each of its columns.
struct Fp8Factor {
  Matrix lines;
  const float* scales = nullptr;
};

/// Whether its low-precision terms can be joined into one of FP8.
bool takes_fp8(const Gemm& gemm);

/// Of those terms. Both lie in the workspace.
Fp8Factor round_left_factors(Launcher& gpu, const Gemm& gemm);
Fp8Factor round_right_factors(Launcher& gpu, const Gemm& gemm);

}  // namespace graft::cuda
