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
  MixerNorm,
  Query,
  Key,
  Value,
  QueryKeyValue,
  QueryNorm,
  KeyNorm,
  AttentionOutput,
  MixerOutputNorm,
  FeedForwardNorm,
  Gate,
  Up,
  GateUp,
  Down,
  FeedForwardOutputNorm,
  /// These three are the sublayer that takes a block's per-layer input.
  PerLayerGate,
  PerLayerOutput,
  PerLayerOutputNorm,
  /// One number, which multiplies the stream at the block's end.
  StreamScale,
  FinalNorm,
  Head,
};
inline constexpr std::size_t kRoleCount = static_cast<std::size_t>(Role::Head) + 1;

/// Norm is any vector of factors, a StreamScale too.
enum class ModuleKind : std::uint8_t { Linear, Embedding, Norm };

/// The block of the modules that lie outside every block.
inline constexpr int kNoBlock = -1;

/// A module's place in Checkpoint::modules().
using ModuleId = std::size_t;

/// One module of the model, as transformers would list it.
struct ModuleSpec {
  /// "model.layers.0.self_attn.q_proj".
  std::string name;
  Role role = Role::Embedding;
  int block = kNoBlock;
  ModuleKind kind = ModuleKind::Linear;
  /// An embedding takes `in` ids to `out` columns. A norm has `in` = 1.
  Index in = 0;
  Index out = 0;
  bool has_bias = false;
  /// The weight is stored [in, out], not [out, in]: embeddings, and transformers' Conv1D.
  bool stored_transposed = false;
  /// To transformers it is a buffer, not a module: its tensor has no ".weight", and never trains.
  bool is_buffer = false;

  std::string weight_name() const { return is_buffer ? name : name + ".weight"; }

  Shape weight_shape() const {
    if (kind == ModuleKind::Norm) return {out};
    return stored_transposed ? Shape{in, out} : Shape{out, in};
  }
};

}  // namespace graft
