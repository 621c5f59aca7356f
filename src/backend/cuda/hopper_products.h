#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// Gathers products for Hopper's matmul kernel, which takes several in a launch.
class HopperProducts {
 public:
  explicit HopperProducts(Launcher& gpu) : gpu_(gpu) {}

  /// False, with nothing done, if the product is not for this kernel. Copies of its factors stay in
  /// the workspace.
  bool add(const Product& product);
  void launch();

 private:
  Matrix readable(const Matrix& factor, bool by_rows);

  Launcher& gpu_;
  HopperMatmul job_;
  int sum_count_ = 0;
  int term_count_ = 0;
  bool by_rows_ = false;
  FactorCopies copies_;
  int copy_count_ = 0;
};

}  // namespace graft::cuda
