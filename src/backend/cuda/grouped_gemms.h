#pragma once

#include <vector>

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// A GEMM in which each expert's rows meet its own right factors. It chooses the kernel.
class GroupedSum {
 public:
  /// `bias` is optional, with a row for each expert.
  GroupedSum(Launcher& gpu, Integers starts, const Matrix& out, float alpha = 1,
             const Matrix& bias = {})
      : gpu_(gpu), gemm_{.starts = starts, .out = out, .alpha = alpha, .bias = bias} {}

  GroupedSum& add(const Matrix& a, FunctionRef<Matrix(Index expert)> b);
  void run();

 private:
  Index experts() const { return std::ssize(gemm_.starts) - 1; }
  std::span<const Matrix> factors(int term) const {
    return std::span(factors_).subspan(term * experts(), experts());
  }

  bool is_skinny() const;
  bool fits_hopper() const;
  void run_on_hopper(Index first, Index count);

  Launcher& gpu_;
  GroupedGemm gemm_;
  /// Term after term.
  std::vector<Matrix> factors_;
};

}  // namespace graft::cuda
