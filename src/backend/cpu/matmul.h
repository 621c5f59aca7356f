#pragma once

#include <vector>

#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Cuts products into tasks of one block of columns and one chunk of rows. A worker packs a
/// block's share of `b` once, into its second-level cache, and runs chunks of `a` past it.
///
/// The order of each sum follows from the shapes alone, never from the threads or the caches.
class MatmulRunner {
 public:
  explicit MatmulRunner(Workers& workers);

  void run(const Matmul& op);

 private:
  struct Plan {
    Product product;
    /// The transposes of those `a` that cannot be read in place; null data for the others.
    std::array<Panels, Product::kMaxTerms> prepared;
    bool unpacked = false;
    Index pass_words = 0;
    Index block_cols = 0;
    Index chunks = 0;
    Index first_task = 0;
  };

  struct alignas(64) PackedBlock {
    /// The first task of the block that a worker holds.
    Index task = -1;
  };

  Plan make_plan(const Product& product) const;
  Index packed_bytes(const Plan& plan) const;
  void prepare_left_operands();
  void run_task(Index task, int worker);
  void multiply_in_passes(const Plan& plan, Index chunk, Index col, bool pack, std::byte* memory,
                          const Matrix& sums, Epilogue last) const;

  Workers& workers_;
  Index block_bytes_;
  std::vector<Plan> plans_;
  std::vector<PackedBlock> held_;
};

}  // namespace graft::cpu
