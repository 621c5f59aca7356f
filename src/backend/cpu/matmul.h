#pragma once

#include <vector>

#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Cuts GEMMs into tasks of one block of columns and one chunk of rows. A worker packs a
/// slab of the block's part of `b` into its second-level cache, and runs chunks of `a` past it.
///
/// The order of each sum follows from the shapes alone, never from the threads or the caches.
class MatmulRunner {
 public:
  explicit MatmulRunner(Workers& workers);

  void run(const Matmul& op);

 private:
  struct Plan {
    Gemm gemm;
    /// The transposes of those `a` that cannot be read in place; null data for the others.
    std::array<Panels, Gemm::kMaxTerms> prepared{};
    /// The GEMM is transposed so that `a` is the weights, which are read once.
    bool streamed = false;
    bool unpacked = false;
    Index slab_words = 0;
    Index slabs = 0;
    Index block_cols = 0;
    Index chunks = 0;
    Index first_task = 0;
    /// Holds the f32 sums between rounds.
    Matrix partial;

    /// Chunks share a packed slab, so they take one in each round. A lone chunk takes them all.
    Index rounds() const { return chunks == 1 ? 1 : slabs; }
  };

  /// What a task works on.
  struct Block {
    Index chunk = 0;
    Index col = 0;
    std::byte* memory = nullptr;
    /// Whether `memory` already holds the slab.
    bool packed = false;
  };

  struct alignas(64) PackedBlock {
    /// The first task of the block that a worker holds.
    Index task = -1;
  };

  Plan make_plan(const Gemm& gemm, Index all_cols) const;
  void prepare_shared_memory();
  void run_task(Index round, Index task, int worker);
  void multiply_slab(const Plan& plan, Index slab, const Block& block,
                     const Epilogue& epilogue) const;

  Workers& workers_;
  std::vector<Plan> plans_;
  std::vector<PackedBlock> held_;
};

}  // namespace graft::cpu
