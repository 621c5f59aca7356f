#pragma once

#include <deque>

#include "model/decoder.h"
#include "parallel/frozen_weights.h"
#include "parallel/gradient_flow.h"
#include "parallel/weight_gather.h"

namespace graft {

/// What a rank's weights and their gradients take.
struct WeightMemory {
  /// Its shards, or what it holds whole.
  Index at_rest = 0;
  /// Blocks that are gathered, their whole gradients, and what is on its way.
  Index in_transit = 0;
  /// How much of these two lies on a device that the shards are not on.
  Index offload_device = 0;
};

/// The weights of one rank, be it the only one. It holds its shard of the trained values and of
/// their gradient, each as one f32 vector, and has each block in place when the decoder needs it.
class RankWeights final : public BlockHooks {
 public:
  /// Takes no memory yet, but micro-batches can be measured. The arguments must outlive it.
  RankWeights(const TrainedTensors& tensors, const Mesh& mesh, Memories memories,
              const LayoutSettings& layout, const GatherSettings& gather);
  RankWeights(const RankWeights&) = delete;
  RankWeights& operator=(const RankWeights&) = delete;

  const ModelShard& model_shard() const { return model_shard_; }
  const Weights& weights() const { return weights_; }
  /// The adapter's, by module. Empty without one.
  std::span<const Lora> loras() const { return loras_; }
  DecoderShard decoder_shard();

  /// Of the two vectors, with padding that stays zero.
  Index length() const { return spreads_.back().layout.shard_end; }
  const Matrix& values() const { return values_; }
  const Matrix& gradient() const { return gradient_; }
  /// In the order in which they lie.
  std::span<const TensorPiece> pieces() const { return pieces_; }

  WeightMemory memory() const;
  void count_traffic(Index micro_batches, Traffic& traffic) const;

  /// Takes the memory, and reads this rank's part of the frozen weights. It involves no other rank.
  void load_frozen(int threads, Reporter& reporter);
  /// Fills a vector like `values` with this rank's pieces.
  void read_pieces(const TensorSource& source, const Matrix& vector) const;

  /// Whether the backward passes that follow end their step.
  void set_last_micro_batch(bool last) { last_micro_batch_ = last; }
  /// Completes `gradient`. The values may change until the next pass.
  void finish_step();
  /// For values that have changed.
  void forget_gathered();

  void acquire(int block, Direction direction) override;
  void gradients_ready(int block) override;

 private:
  /// The weights that are spread over the same ranks.
  struct SpreadWeights {
    SpreadWeights(const RankWeights& owner, bool of_experts, const LayoutSettings& settings,
                  const GatherSettings& gathering, Index shard_start);

    ShardLayout layout;
    WeightGather gather;
    GradientFlow flow;
    Buffer frozen_shard;
  };

  void describe_modules();
  void load_frozen_adapter();
  void bind_bundle(SpreadWeights& spread, int bundle);
  void bind_trained(const LocalTensor& tensor, const Parameter& stored);

  const TrainedTensors& tensors_;
  const Mesh& mesh_;
  Memories memories_;
  ModelShard model_shard_;
  Weights weights_;
  std::vector<Lora> loras_;
  std::vector<DeviceTensor> frozen_factors_;
  bool holds_frozen_;
  FrozenWeights frozen_;
  std::deque<SpreadWeights> spreads_;
  std::vector<TensorPiece> pieces_;
  /// What each module's `inputs` points to.
  std::vector<std::vector<Range>> inputs_;
  std::vector<Buffer> buffers_;
  Matrix values_{no_memory().get()};
  Matrix gradient_;
  bool last_micro_batch_ = true;
};

}  // namespace graft
