#pragma once

#include <vector>

#include "backend/cpu/kernels/w8a8_gemm.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Runs the GEMMs that have int8 terms. A worker rounds a block of columns of each `b` into
/// its second-level cache, and runs strips of rows past it. The float terms, which are LoRA's, end
/// the same sums, so the output is written once.
class W8A8MatmulRunner {
 public:
  W8A8MatmulRunner(Workers& workers, Isa isa);

  /// Takes what it can, and gives back the rest, which must run first.
  Matmul take_from(const Matmul& op);
  void run();

 private:
  struct Job {
    Gemm gemm;
    /// The rounded `a` of each int8 term.
    std::array<std::byte*, Gemm::kMaxTerms> strips{};
    Index block_cols = 0;
    Index first_task = 0;
  };

  struct alignas(64) HeldBlock {
    /// The first task of the block that a worker holds.
    Index task = -1;
  };

  void take(Gemm& gemm);
  Index strip_bytes(const Matrix& a) const;
  Index column_bytes(const Term& term) const;
  void round_rows();
  void round_block(const Matrix& b, std::byte* floats, std::byte* panels) const;
  void run_task(Index task, int worker);
  void multiply_strip(const Job& job, std::span<const Panels> panels, Index row,
                      const Epilogue& epilogue) const;

  Workers& workers_;
  const W8A8Kernels kernels_;
  /// Of a panel on its way to bytes. Blocks are whole ones.
  const Index width_;
  std::vector<Job> jobs_;
  std::vector<Gemm> rest_;
  std::vector<HeldBlock> held_;
};

}  // namespace graft::cpu
