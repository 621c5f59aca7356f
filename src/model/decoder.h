#pragma once

#include <span>
#include <vector>

#include "graft/moe.h"
#include "model/block.h"

namespace graft {

struct BackwardSettings {
  /// What each label's negative log-probability counts in the loss.
  float loss_scale = 1;
  /// The first this many blocks save only their input, and run again in the backward pass.
  int recomputed_blocks = 0;
  MoeCombineGradientStrategy combine_gradient = MoeCombineGradientStrategy::Serial;
  /// What a sequence's balancing loss counts in the loss, for each of its tokens.
  float balance_scale = 0;
};

/// The memory that a pass takes.
struct PassMemory {
  Index saved = 0;
  Index scratch = 0;

  Index total() const { return saved + scratch; }
};

/// The one forward pass, for training, scoring and generation. Each result lies in the decoder's
/// own memory until the next call.
class Decoder {
 public:
  /// All three must outlive it.
  Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend);

  /// Each label's log-probability.
  std::span<const float> score(const Batch& batch);

  /// The same, and adds the loss's gradient to those of the weights that train.
  std::span<const float> train(const Batch& batch, const BackwardSettings& settings);

  /// After `train` with a `balance_scale`: the sum of each sequence's balancing loss times its
  /// tokens.
  double balance_loss() const { return balance_loss_; }

  /// [outputs, vocabulary], row after row. `weights`, if given, stand in for the decoder's own.
  std::span<const float> logits(const Batch& batch, const Weights* weights = nullptr);

  /// What `train` would take. Computes nothing, and reads only the batch's sizes.
  PassMemory measure(const Batch& batch, const BackwardSettings& settings);

  PassMemory measure_score(const Batch& batch) { return measure(batch, Goal::Score, {}); }
  PassMemory measure_logits(const Batch& batch) { return measure(batch, Goal::Logits, {}); }

  /// Takes memory now, so that passes which need no more allocate nothing.
  void reserve(const PassMemory& memory);

 private:
  enum class Goal : std::uint8_t { Score, Train, Logits };

  struct BlockRecord {
    BlockState input;
    std::size_t tape_mark = 0;
    Index saved_mark = 0;
  };

  PassMemory measure(const Batch& batch, Goal goal, const BackwardSettings& settings);
  std::span<const float> run(const Batch& batch, Goal goal, const BackwardSettings& settings);
  Matrix run_pass(Pass& pass, Goal goal, const BackwardSettings& settings);
  void forward_blocks(Pass& pass, BlockState& state, int recomputed_blocks);
  void backward_blocks(Pass& pass, int recomputed_blocks);
  BlockContext context(int block) const {
    return {spec_, stand_in_ != nullptr ? *stand_in_ : weights_, rope_tables_, block, routers_};
  }

  const ModelSpec& spec_;
  const Weights& weights_;
  const Weights* stand_in_ = nullptr;
  Backend& backend_;
  PassMemory reserved_;
  Arena saved_;
  Arena scratch_;
  Tape tape_;
  std::vector<Matrix> rope_tables_;
  std::vector<BlockRecord> blocks_;
  std::vector<float> result_;
  const RouterTraining* routers_ = nullptr;
  std::vector<float> tallies_;
  double balance_loss_ = 0;
};

}  // namespace graft
