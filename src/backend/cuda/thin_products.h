#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// Gathers the products with few columns, or few rows, for one launch.
class ThinProductBatch {
 public:
  explicit ThinProductBatch(Launcher& gpu) : gpu_(gpu) {}

  /// False, with nothing done, for any other.
  bool add(Product product);
  void launch();

 private:
  Launcher& gpu_;
  ThinProducts job_;
  int count_ = 0;
};

}  // namespace graft::cuda
