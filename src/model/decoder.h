#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/precision.h"
#include "backend/transfers.h"
#include "graft/moe.h"
#include "model/block_stack.h"
#include "model/stage_link.h"

namespace graft {

/// How one forward pass runs, and its backward pass if it has one.
struct PassSettings {
  /// See BlockStack::forward.
  int checkpointed_blocks = 0;
  MoeCombineGradientStrategy combine_gradient = MoeCombineGradientStrategy::Serial;
  /// What a sequence's balancing loss counts in the loss, for each of its tokens.
  float balance_scale = 0;
  /// In a pipeline: an earlier micro-batch's `backward` comes right after this `forward`.
  bool backward_follows = false;
  /// The precision is the pass's own: which frozen weights it multiplies in 8 bits, and whether it
  /// may round activations to int8 for quantised ones, which no pass that trains does.
  LowPrecision low_precision;
  bool allows_int8_dots = false;
  /// If set, these stand in for the decoder's own.
  const Weights* weights = nullptr;
  PassObserver* observer = nullptr;
};

/// The memory that a pass takes.
struct PassMemory {
  Index saved = 0;
  Index scratch = 0;
  /// The backend takes this itself.
  Index workspace = 0;

  Index total() const { return saved + scratch + workspace; }
};

/// What one rank runs of a model that several share.
struct DecoderShard {
  /// By default all. The first stage also embeds, and the last has the head.
  std::optional<Range> blocks;
  bool earlier_stages_train = false;
  bool stage_trains = false;
  Peers peers;
  BlockHooks* hooks = nullptr;
};

/// The one forward pass, for training, scoring and generation: embeddings, the block stack and the
/// head. It knows no loss. Each result lies in the decoder's own memory until the next call.
class Decoder {
 public:
  /// All three must outlive it.
  Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend,
          DecoderShard model_shard = {});

  /// Each label's log-probability.
  std::span<const float> score(const Batch& batch, const PassSettings& settings = {});

  /// A pass that trains, for which `batch` must last. `results` gives the log-probabilities, and is
  /// the only call that waits for the device. `backward` takes the loss's gradient at each, and
  /// adds to those of the weights. A stage without the head has no log-probabilities.
  void forward(const Batch& batch, const PassSettings& settings);
  std::span<const float> results();
  void backward(std::span<const float> dlogprobs);

  /// Waits until the other stages have all that this one sent.
  void finish_sends() { link_.finish(model_shard_.peers.stages); }

  /// Of the latest pass or measurement.
  const Traffic& traffic() const { return model_shard_.peers.traffic; }

  /// After `results`, with a `balance_scale`: the sum of each sequence's balancing loss times its
  /// tokens.
  double balance_loss() const { return balance_loss_; }

  /// [outputs, vocabulary] in f32, on the device, for which it does not wait. `weights`, if given,
  /// stand in for the decoder's own.
  Matrix logits(const Batch& batch, const Weights* weights = nullptr);

  /// What `forward` and `backward` would take. Computes nothing, and reads only the batch's sizes.
  PassMemory measure(const Batch& batch, const PassSettings& settings);

  PassMemory measure_score(const Batch& batch) { return measure(batch, Goal::Score, {}); }
  PassMemory measure_logits(const Batch& batch) { return measure(batch, Goal::Logits, {}); }

  /// Takes memory now, so that passes which need no more allocate nothing.
  void reserve(const PassMemory& memory);
  Index reserved_bytes() const { return reserved_.total(); }

 private:
  enum class Goal : std::uint8_t { Score, Train, Logits };

  PassMemory measure(const Batch& batch, Goal goal, const PassSettings& settings);
  Matrix run(const Batch& batch, Goal goal, const PassSettings& settings);
  void begin_pass(Pass& pass);
  Matrix run_forward(Pass& pass, Goal goal, const PassSettings& settings);
  void run_backward(Pass& pass);
  bool has_head() const { return own_blocks_.end() == std::ssize(spec_.blocks); }
  bool takes_gradient() const {
    return !has_head() && (model_shard_.earlier_stages_train || model_shard_.stage_trains);
  }
  BlockContext context() const {
    return {spec_, settings_.weights != nullptr ? *settings_.weights : weights_, rope_tables_,
            kNoBlock, routers_};
  }

  const ModelSpec& spec_;
  const Weights& weights_;

  Backend& backend_;
  DecoderShard model_shard_;
  Range own_blocks_;
  BlockStack stack_;
  StageLink link_;
  PassMemory reserved_;
  Arena saved_;
  Arena scratch_;
  Tape tape_;

  // What the forward half of a pass leaves for the backward half.
  std::optional<Pass> pass_;
  PassSettings settings_;
  BlockState state_;
  std::vector<Matrix> rope_tables_;

  std::size_t head_mark_ = 0;

  RouterTraining* routers_ = nullptr;

  const Batch* batch_ = nullptr;

  Readback result_;

  Readback counts_;
  Readback probabilities_;

  double balance_loss_ = 0;
};

}  // namespace graft
