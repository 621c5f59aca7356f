#pragma once

// Where each of a rank's tensors lies: in its block when that is gathered, and in the shards. It is
// all arithmetic on shapes, so it also serves for planning.

#include <vector>

#include "parallel/frozen_matrix.h"

namespace graft {

/// This rank's cut of a trained tensor.
struct LocalTensor {
  const TrainedTensor* whole = nullptr;
  TensorCut cut;
  /// See `runs_by_holders`.
  AxisRuns holders;
  /// Its holders each get a partial sum of its gradient, rather than all of it.
  bool has_partial_gradient = false;
  /// It is a tied weight, which another stage owns.
  bool borrowed = false;
  /// As the operations read it.
  DType type = DType::F32;
  /// In its bundle's gradient, and in the gathered bytes.
  Index offset = 0;
  Index byte_offset = 0;
};

/// Consecutive trained values of a bundle that are dealt out, a range to each shard.
struct Slicing {
  std::vector<Range> values;
  std::vector<Range> bytes;
  /// Where this rank's range lies in its shard.
  Index shard_offset = 0;
};

/// Some consecutive values of a tensor's cut, in this rank's shard.
struct TensorPiece {
  const LocalTensor* tensor = nullptr;
  Range values;
  Index shard_offset = 0;
  /// Of all the ranks that hold these values, this one counts and saves them.
  bool owned = false;
};

/// One part of a frozen weight.
struct LocalMatrix {
  ModuleId module = 0;
  FrozenMatrix matrix;
  /// It is [in, out].
  bool transposed = false;
  /// Of its tables, in the gathered bytes.
  std::array<Index, 2> byte_offsets{};
};

/// The tensors that are gathered together: a block's, or those outside the blocks.
struct Bundle {
  std::vector<LocalMatrix> frozen;
  /// For each shard.
  std::vector<Range> frozen_bytes;
  Index frozen_shard_offset = 0;

  std::vector<LocalTensor> trained;
  std::vector<Slicing> slicings;
  std::vector<TensorPiece> pieces;
  /// With padding.
  Index length = 0;
  Range shard;

  /// The frozen tensors, and then the trained ones.
  Index gathered_bytes = 0;
};

struct LayoutSettings {
  /// Of the matrices, when they are gathered.
  DType compute = DType::F32;
  std::optional<DType> quantized;
  bool by_rows = false;
  bool offloads = false;
  /// False for a LoRA adapter that runs on frozen weights which are held already.
  bool holds_frozen = true;
};

/// All bundles that are spread over the same ranks.
struct ShardLayout {
  /// The experts' modules if `of_experts`, and the others if not. Unless experts are split, all are
  /// "the others". Its trained values follow the first `shard_start` of this rank's.
  ShardLayout(const TrainedTensors& tensors, const ModelShard& model_shard, const Mesh& mesh,
              bool of_experts, const LayoutSettings& settings, Index shard_start);
  // Pieces point to tensors.
  ShardLayout(const ShardLayout&) = delete;
  ShardLayout& operator=(const ShardLayout&) = delete;

  Spread spread;
  /// Nothing is gathered: the operations use the shards, or the model's files.
  bool in_place = false;
  /// Those outside the blocks, and then each of this stage's blocks.
  std::vector<Bundle> bundles;
  Index shard_end = 0;
  Index frozen_shard_bytes = 0;
};

/// A block's place in ShardLayout::bundles.
inline int bundle_of(const ModelShard& model_shard, int block) {
  return block == kNoBlock ? 0 : 1 + block - static_cast<int>(model_shard.blocks.first);
}

}  // namespace graft
