#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// Gathers the GEMMs with few columns, or few rows, for one launch.
class ThinGemmBatch {
 public:
  explicit ThinGemmBatch(Launcher& gpu) : gpu_(gpu) {}

  /// False, with nothing done, for any other.
  bool add(Gemm gemm);
  void launch();

 private:
  Launcher& gpu_;
  ThinGemms job_;
  int count_ = 0;
};

}  // namespace graft::cuda
