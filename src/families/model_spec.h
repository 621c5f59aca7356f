#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "backend/operations.h"

namespace graft {

struct NormSpec {
  float epsilon = 0;
  /// LayerNorm with a bias, rather than RMSNorm.
  bool centered = false;
  /// Added to each weight when it is used. The weights themselves stay as transformers has them.
  float offset = 0;
};

/// How many sets of keys and values may be on their way to later blocks.
inline constexpr int kSharedKeySlots = 2;

struct AttentionSpec {
  Index heads = 0;
  Index key_heads = 0;
  Index head_size = 0;
  float scale = 1;
  /// 0 for none.
  Index window = 0;
  /// An index into ModelSpec::rope_frequencies, or -1 for none.
  int rope = -1;
  /// One projection gives queries, keys and values, in that order.
  bool fused_projection = false;
  bool projection_bias = false;
  bool output_bias = false;
  /// Queries and keys are normalised head by head, before RoPE.
  bool head_norms = false;
  /// RoPE turns columns 2 i and 2 i + 1 of a head, rather than i and i + half.
  bool neighbour_pairs = false;
  /// Multiplies the columns that RoPE turns. Where all turn, `scale` holds its square instead.
  float rope_magnitude = 1;
  /// Each score becomes cap * tanh(score / cap). 0 for none.
  float soft_cap = 0;
  /// Values are normalised head by head, without a weight.
  bool value_norm = false;
  /// The key projection's output is the values too.
  bool keys_as_values = false;
  /// Where it leaves its keys and values for later blocks, or -1.
  int shared_slot = -1;
  /// It has no keys and values of its own, and attends to those in `shared_slot`.
  bool reuses_keys = false;
};

struct DenseFeedForwardSpec {
  Index width = 0;
  Nonlinearity function = Nonlinearity::Silu;
  /// f(gate) * up, rather than f(up).
  bool gated = true;
  bool bias = false;
  /// One projection gives gate and up, in that order.
  bool fused_projection = false;
};

struct BlockSpec {
  std::variant<AttentionSpec> mixer;
  std::variant<DenseFeedForwardSpec> feed_forward;
  /// Both sublayers' outputs are normalised before they join the stream.
  bool output_norms = false;
  /// The block ends by multiplying the stream by a stored number.
  bool scales_stream = false;
};

/// A second embedding, of which each block gets its own `width` columns, to gate a third sublayer.
struct PerLayerInputSpec {
  /// 0 for none.
  Index width = 0;
  Index vocabulary = 0;
  Nonlinearity function = Nonlinearity::GeluTanh;
};

/// LongRoPE: a sequence longer than `trained_length` has other frequencies, at all its positions.
struct LongRopeSpec {
  /// 0 for none.
  Index trained_length = 0;
  /// In place of the model's one set.
  std::vector<float> frequencies;

  bool applies_to(Index length) const { return trained_length > 0 && length > trained_length; }
};

/// All that the decoder knows about a model's mathematics.
struct ModelSpec {
  Index vocabulary = 0;
  Index hidden = 0;
  /// The longest sequence that the model is made for.
  Index max_positions = 0;
  bool learned_positions = false;
  bool tied_head = false;
  NormSpec norm;
  /// Radians per position, one for each pair of columns that turns.
  std::vector<std::vector<float>> rope_frequencies;
  std::vector<BlockSpec> blocks;
  float embedding_scale = 1;
  /// Each logit becomes cap * tanh(logit / cap). 0 for none.
  float logit_soft_cap = 0;
  PerLayerInputSpec per_layer_input;
  LongRopeSpec long_rope;
};

/// A hash of the settings that do not show in the tensors' shapes. Saved runs store it, so a new
/// setting counts only where it is not at its default.
std::uint64_t spec_fingerprint(const ModelSpec& spec);

}  // namespace graft
