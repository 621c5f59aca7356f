#pragma once

#include <memory>
#include <string>

#include "backend/cuda/context.h"

namespace graft::cuda {

/// out = alpha a b, or that added to it. The factors are of one float type, in either layout. The
/// output is row-major, and of their type or f32.
struct BlasGemm {
  Matrix a;
  Matrix b;
  Matrix out;
  float alpha = 1;
  bool accumulate = false;
};

/// cuBLASLt, with sums in f32. One thread uses it at a time.
class Blas {
 public:
  /// Throws InputError if it is not installed.
  explicit Blas(Context& context);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  static std::string version();

  /// It has no kernel for some alignments.
  bool takes(const BlasGemm& gemm);
  void run(const BlasGemm& gemm, CUstream stream);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace graft::cuda
