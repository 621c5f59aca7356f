#pragma once

#include "backend/cuda/fp8_factors.h"

namespace graft::cuda {

/// Gathers GEMMs for Hopper's matmul kernel, which takes several in a launch.
class HopperGemms {
 public:
  explicit HopperGemms(Launcher& gpu) : gpu_(gpu) {}

  /// False, with nothing done, if the GEMM is not for this kernel. Copies of its factors stay in
  /// the workspace.
  bool add(const Gemm& gemm);
  void launch();

 private:
  Matrix readable(const Matrix& factor, bool by_rows);
  Fp8Factor left_in_fp8(const Gemm& gemm);

  Launcher& gpu_;
  HopperMatmul job_;
  int sum_count_ = 0;
  int term_count_ = 0;
  bool by_rows_ = false;
  bool in_fp8_ = false;
  Matrix last_input_;
  Fp8Factor last_input_in_fp8_;
  FactorCopies copies_;
  int copy_count_ = 0;
};

}  // namespace graft::cuda
