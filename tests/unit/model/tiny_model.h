#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/random.h"
#include "families/model_spec.h"
#include "model/weights.h"
#include "ops/batch.h"
#include "tensor/arena.h"

namespace graft::testing {

enum class Kind : std::uint8_t {
  Modern,
  /// LayerNorm, learned positions and a tied head.
  Classic,
  /// Shared keys, per-layer inputs, output norms, soft caps, and LongRoPE beyond five tokens.
  Sharing,
  /// Latent attention with and without a narrow query, and attention with gates and sinks.
  Latent,
  /// The delta rule, latent attention and experts.
  Hybrid,
  /// Several residual streams, n-grams and an indexer.
  Streams,
};

/// Unlike blocks, in sizes that fit no vector. Between them the kinds use every mechanism.
ModelSpec tiny_spec(Kind kind, Index vocabulary = 23);

/// One stored tensor of a model.
struct Tensor {
  std::string name;
  ModuleId module = 0;
  ModuleSpec spec;
  bool lora = false;
  /// Dense, and with a gradient whether it trains or not.
  Parameter parameter;

  std::span<float> values() const;
  std::span<float> gradient() const;
};

using Selection = std::function<bool(const Tensor&)>;

struct Row {
  std::vector<TokenId> tokens;
  std::vector<TokenId> labels;
  std::uint64_t key = 0;
};

/// A model in f32, with LoRA on the modules that `has_lora` picks. Nothing trains at first.
class TinyModel {
 public:
  /// Draws every tensor at random, norms, biases and LoRA's B included.
  TinyModel(ModelSpec spec, const Selection& has_lora, Index rank = 3);
  /// Has only the shapes, which is enough to plan memory.
  static TinyModel without_values(ModelSpec spec, const Selection& has_lora, Index rank);

  const ModelSpec& spec() const { return spec_; }
  const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }
  std::span<const Lora> loras() const { return loras_; }
  Batch batch_of(std::span<const Row> rows, float dropout = 0) const;
  const std::vector<Tensor>& tensors() const { return tensors_; }

  /// Freezes all other tensors.
  void train_only(const Selection& trains);

  /// Each tensor's gradient. Leaves them zero.
  std::vector<std::vector<float>> take_gradients();

 private:
  TinyModel(ModelSpec spec, const Selection& has_lora, Index rank, Arena arena);
  void add(Tensor tensor, const Shape& shape, Parameter& slot);

  ModelSpec spec_;
  std::vector<ModuleSpec> modules_;
  Weights weights_;
  std::vector<Lora> loras_;
  Arena arena_;
  std::vector<Tensor> tensors_;
  /// Where each tensor is used.
  std::vector<Parameter*> slots_;
};

/// Rows of random tokens, about a quarter of them without a label.
std::vector<Row> random_rows(const std::vector<Index>& lengths, Index vocabulary);

/// Choices of what trains.
inline bool everything(const Tensor& /*tensor*/) { return true; }
inline bool nothing(const Tensor& /*tensor*/) { return false; }
inline bool in_blocks(const Tensor& tensor) { return tensor.spec.block != kNoBlock; }
inline bool lora(const Tensor& tensor) { return tensor.lora; }

}  // namespace graft::testing
