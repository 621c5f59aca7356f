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
};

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
};

struct DenseFeedForwardSpec {
  Index width = 0;
  Nonlinearity function = Nonlinearity::Silu;
  /// f(gate) * up, rather than f(up).
  bool gated = true;
  bool bias = false;
};

struct BlockSpec {
  std::variant<AttentionSpec> mixer;
  std::variant<DenseFeedForwardSpec> feed_forward;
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
};

}  // namespace graft
