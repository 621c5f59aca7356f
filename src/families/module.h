#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "tensor/matrix.h"
#include "tensor/stored_tensor.h"

namespace graft {

/// What the decoder uses a module for.
enum class Role : std::uint8_t {
  Embedding,
  PositionEmbedding,
  /// These three make every block's per-layer input.
  PerLayerEmbedding,
  PerLayerProjection,
  PerLayerProjectionNorm,
  /// A block's n-gram embeddings.
  NgramEmbedding,
  NgramKey,
  NgramValue,
  NgramKeyNorm,
  NgramQueryNorm,
  NgramConvolutionNorm,
  NgramConvolution,
  MixerNorm,
  /// With hyper-connections, each reader of the streams has two layers for its gates, and each
  /// sublayer one for the weights of its output.
  MixerStreamsDown,
  MixerStreamsUp,
  MixerStreamsWrite,
  Query,
  Key,
  Value,
  QueryKeyValue,
  QueryNorm,
  KeyNorm,
  AttentionSinks,
  IndexProjection,
  IndexQueryNorm,
  IndexKeyNorm,
  /// MLA narrows its input, normalises that, and widens it.
  QueryDown,
  QueryDownNorm,
  QueryUp,
  LatentDown,
  LatentNorm,
  LatentUp,
  AttentionOutput,
  /// Gated DeltaNet's queries, keys and values, and its output's gate.
  DeltaInput,
  DeltaGate,
  /// How strongly a token corrects the memory, and how fast that decays; or both in one.
  DeltaStrength,
  DeltaDecay,
  DeltaRates,
  DeltaConvolution,
  DeltaDecayBias,
  /// The logarithm of each head's rate of decay.
  DeltaDecayLog,
  /// Its weight never has the model's offset.
  DeltaNorm,
  DeltaOutput,
  MixerOutputNorm,
  FeedForwardNorm,
  FeedForwardStreamsDown,
  FeedForwardStreamsUp,
  FeedForwardStreamsWrite,
  Gate,
  Up,
  GateUp,
  Down,
  Router,
  SelectionBias,
  ExpertGateUp,
  ExpertDown,
  SharedGate,
  SharedUp,
  SharedDown,
  SharedWeight,
  /// These five are for experts beside a dense feed-forward.
  RouterNorm,
  ExpertScales,
  ExpertsNorm,
  DenseOutputNorm,
  ExpertsOutputNorm,
  FeedForwardOutputNorm,
  /// These three are the sublayer that takes a block's per-layer input.
  PerLayerGate,
  PerLayerOutput,
  PerLayerOutputNorm,
  /// One number, which multiplies the residual at the block's end.
  StreamScale,
  FinalNorm,
  FinalStreamsDown,
  FinalStreamsUp,
  Head,
};
inline constexpr std::size_t kRoleCount = static_cast<std::size_t>(Role::Head) + 1;

enum class ModuleKind : std::uint8_t {
  Linear,
  Embedding,
  Norm,
  /// Any other vector.
  Vector,
  /// `in` taps for each of `out` channels.
  Convolution,
  /// The same linear layer of every expert.
  Experts,
};

/// The block of the modules that lie outside every block.
inline constexpr int kNoBlock = -1;

/// A module's place in ModelWeights::modules().
using ModuleId = std::size_t;

/// One module of the model, as transformers would list it.
struct ModuleSpec {
  /// "model.layers.0.self_attn.q_proj".
  std::string name;
  Role role = Role::Embedding;
  int block = kNoBlock;
  ModuleKind kind = ModuleKind::Linear;
  /// An embedding takes `in` ids to `out` columns. A norm or vector has `in` = 1.
  Index in = 0;
  Index out = 0;
  bool has_bias = false;
  /// The weight is stored [in, out], not [out, in]: embeddings, and transformers' Conv1D.
  bool stored_transposed = false;
  /// To transformers it is a buffer, and never trains.
  bool is_buffer = false;
  /// To transformers it is a tensor of another module, so its name has no ".weight".
  bool is_bare = false;
  /// A linear layer that to transformers is no `Linear`, so PEFT reaches it only as a parameter.
  bool is_custom = false;
  /// For the kind Experts.
  Index experts = 0;

  std::string weight_name() const { return is_bare ? name : name + ".weight"; }
  std::string bias_name() const { return name + (is_bare ? "_bias" : ".bias"); }

  /// Whether it is a matrix that is used as it is stored, and can take LoRA.
  bool is_matrix() const {
    return kind == ModuleKind::Linear || kind == ModuleKind::Embedding ||
           kind == ModuleKind::Experts;
  }

  /// As transformers has it in memory.
  Shape weight_shape() const {
    if (kind == ModuleKind::Convolution) return {out, 1, in};
    if (!is_matrix()) return {out};
    Shape shape = stored_transposed ? Shape{in, out} : Shape{out, in};
    if (kind == ModuleKind::Experts) shape.insert(shape.begin(), experts);
    return shape;
  }

  Shape bias_shape() const {
    return kind == ModuleKind::Experts ? Shape{experts, out} : Shape{out};
  }
};

}  // namespace graft
