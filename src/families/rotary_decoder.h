#pragma once

#include <optional>

#include "families/family.h"

// What the families that follow Llama share: RMSNorm, RoPE, grouped keys and a gated feed-forward,
// under the same config keys and module names.
namespace graft {

inline constexpr ModuleNames kRotaryNames("model", "layers", false,
                                          {
                                              {Role::Embedding, "embed_tokens"},
                                              {Role::MixerNorm, "input_layernorm"},
                                              {Role::Query, "self_attn.q_proj"},
                                              {Role::Key, "self_attn.k_proj"},
                                              {Role::Value, "self_attn.v_proj"},
                                              {Role::QueryNorm, "self_attn.q_norm"},
                                              {Role::KeyNorm, "self_attn.k_norm"},
                                              {Role::AttentionOutput, "self_attn.o_proj"},
                                              {Role::FeedForwardNorm, "post_attention_layernorm"},
                                              {Role::Gate, "mlp.gate_proj"},
                                              {Role::Up, "mlp.up_proj"},
                                              {Role::Down, "mlp.down_proj"},
                                              {Role::FinalNorm, "norm"},
                                          });

struct SlidingWindow {
  /// 0 for none.
  Index size = 0;
  /// The first block that has it, unless `layer_types` says which do.
  Index first_block = 0;
};

/// How one family differs from the others.
struct RotaryTraits {
  // transformers' defaults for keys that a config leaves out.
  Index vocabulary = 0;
  Index width = 0;
  Index max_positions = 0;
  /// Empty for as many as there are query heads.
  std::optional<Index> key_heads;
  /// Empty for hidden / heads.
  std::optional<Index> head_size;

  bool projection_bias = false;
  bool output_bias = false;
  bool feed_forward_bias = false;
  bool head_norms = false;
  SlidingWindow window;
};

ModelSpec read_rotary_decoder(const Config& config, const RotaryTraits& traits);

/// `sliding_window`, for all blocks. It is 4096 if left out, and off if null.
SlidingWindow read_window(const Config& config);

/// The same behind `use_sliding_window`, from block `max_window_layers` on.
SlidingWindow read_switched_window(const Config& config);

}  // namespace graft
