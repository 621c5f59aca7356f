#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/precision.h"
#include "backend/transfers.h"
#include "graft/moe.h"
#include "model/stage_link.h"

namespace graft {

struct BackwardSettings {
  /// What each label's negative log-probability counts in the loss.
  float loss_scale = 1;
  /// The first this many of its blocks save only their input, and run again in the backward pass.
  int checkpointed_blocks = 0;
  MoeCombineGradientStrategy combine_gradient = MoeCombineGradientStrategy::Serial;
  /// What a sequence's balancing loss counts in the loss, for each of its tokens.
  float balance_scale = 0;
  /// In a pipeline: an earlier pass's `backward` comes right after this `forward`.
  bool backward_follows = false;
  LowPrecision low_precision;
};

/// The memory that a pass takes.
struct PassMemory {
  Index saved = 0;
  Index scratch = 0;
  /// The backend takes this itself.
  Index workspace = 0;

  Index total() const { return saved + scratch + workspace; }
};

enum class Direction : std::uint8_t { Forward, Backward };

/// Follows the loops over the blocks, for weights that are not always in place.
class BlockHooks {
 public:
  virtual ~BlockHooks() = default;

  /// Makes the block's weights readable until the next block's turn and, going backward, its
  /// gradients ready to be added to. kNoBlock comes first, for the modules outside the blocks,
  /// which stay.
  virtual void acquire(int block, Direction direction) = 0;
  virtual void gradients_ready(int block) = 0;
};

/// What one rank runs of a model that several share.
struct DecoderShard {
  /// By default all. The first stage also embeds, and the last has the head.
  std::optional<Range> blocks;
  bool earlier_stages_train = false;
  bool stage_trains = false;
  Peers peers;
  BlockHooks* hooks = nullptr;
  bool keeps_partial_output = false;
};

/// The one forward pass, for training, scoring and generation. Each result lies in the decoder's
/// own memory until the next call.
class Decoder {
 public:
  /// All three must outlive it.
  Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend,
          DecoderShard model_shard = {});

  /// Each label's log-probability.
  std::span<const float> score(const Batch& batch);

  /// The same, and adds the loss's gradient to those of the weights that train.
  std::span<const float> train(const Batch& batch, const BackwardSettings& settings);

  /// The parts of `train`, for which `batch` must last. Only the third waits for the device, and
  /// only for the forward pass. A stage without the head gives no log-probabilities.
  void forward(const Batch& batch, const BackwardSettings& settings);
  void backward();
  std::span<const float> results();

  /// Waits until the other stages have all that this one sent.
  void finish_sends() { link_.finish(model_shard_.peers.stages); }

  /// After `train`, if the share keeps it: see ShardStepResult.
  std::span<const float> partial_output() const { return partial_values_; }
  /// Of the latest pass or measurement.
  const Traffic& traffic() const { return model_shard_.peers.traffic; }

  /// After `train` with a `balance_scale`: the sum of each sequence's balancing loss times its
  /// tokens.
  double balance_loss() const { return balance_loss_; }

  /// [outputs, vocabulary] in f32, on the device, for which it does not wait. `weights`, if given,
  /// stand in for the decoder's own.
  Matrix logits(const Batch& batch, const Weights* weights = nullptr);

  /// Throws if the model's files have changed, so that the latest logits cannot be trusted. `score`
  /// does this itself.
  void check_weights() const { weights_.check_unchanged(); }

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
    bool runs_backward = false;
    std::size_t tape_mark = 0;
    Index saved_mark = 0;
  };

  PassMemory measure(const Batch& batch, Goal goal, const BackwardSettings& settings);
  Matrix run(const Batch& batch, Goal goal, const BackwardSettings& settings);
  void begin_pass(Pass& pass, const BackwardSettings& settings);
  Matrix run_forward(Pass& pass, Goal goal, const BackwardSettings& settings);
  void run_backward(Pass& pass);
  void forward_blocks(Pass& pass);
  void backward_blocks(Pass& pass);
  void acquire(const Pass& pass, int block, Direction direction) const;
  bool has_head() const { return own_blocks_.end() == std::ssize(blocks_); }
  bool takes_gradient() const {
    return !has_head() && (model_shard_.earlier_stages_train || model_shard_.stage_trains);
  }
  bool is_checkpointed(int block) const { return block - own_blocks_.first < checkpointed_blocks_; }
  BlockContext context(int block) const {
    return {spec_, stand_in_ != nullptr ? *stand_in_ : weights_, rope_tables_, block, routers_};
  }

  const ModelSpec& spec_;
  const Weights& weights_;
  const Weights* stand_in_ = nullptr;
  Backend& backend_;
  DecoderShard model_shard_;
  Range own_blocks_;
  StageLink link_;
  PassMemory reserved_;
  Arena saved_;
  Arena scratch_;
  Tape tape_;

  // What the forward half of a pass leaves for the backward half.
  std::optional<Pass> pass_;
  BlockState state_;
  std::vector<Matrix> rope_tables_;
  std::vector<BlockRecord> blocks_;
  std::size_t head_mark_ = 0;
  int checkpointed_blocks_ = 0;
  RouterTraining* routers_ = nullptr;
  Matrix last_share_;

  const Batch* batch_ = nullptr;
  std::vector<float> dlogprobs_;
  Readback result_;
  Readback partial_output_;
  Readback counts_;
  Readback probabilities_;
  std::span<const float> partial_values_;
  double balance_loss_ = 0;
};

}  // namespace graft
