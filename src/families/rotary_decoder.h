#pragma once

#include <functional>
#include <optional>

#include "families/family.h"
#include "families/rope.h"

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
                                              {Role::QueryKeyValue, "self_attn.qkv_proj"},
                                              {Role::QueryNorm, "self_attn.q_norm"},
                                              {Role::KeyNorm, "self_attn.k_norm"},
                                              {Role::AttentionOutput, "self_attn.o_proj"},
                                              {Role::FeedForwardNorm, "post_attention_layernorm"},
                                              {Role::Gate, "mlp.gate_proj"},
                                              {Role::Up, "mlp.up_proj"},
                                              {Role::GateUp, "mlp.gate_up_proj"},
                                              {Role::Down, "mlp.down_proj"},
                                              {Role::FinalNorm, "norm"},
                                          });

inline constexpr std::string_view kFullAttention = "full_attention";

using BlockFilter = std::function<bool(Index block)>;

inline bool all_blocks(Index /*block*/) { return true; }

struct SlidingWindow {
  /// 0 for none.
  Index size = 0;
  /// The blocks that have it, unless `layer_types` says which do.
  BlockFilter applies_to = all_blocks;
  /// transformers does not read `layer_types`, which therefore must not say otherwise.
  bool is_fixed = false;
};

/// How one family differs from the others.
struct RotaryTraits {
  // transformers' defaults for keys that a config leaves out.
  Index vocabulary = 0;
  Index hidden = 4096;
  Index width = 0;
  Index blocks = 32;
  Index max_positions = 0;
  Index heads = 32;
  /// Empty for as many as there are query heads.
  std::optional<Index> num_kv_heads;
  /// Empty for hidden / heads.
  std::optional<Index> head_size;
  double epsilon = 1e-6;
  bool tied_head = false;

  /// Empty for the one that `hidden_act` names.
  std::optional<Nonlinearity> function;
  /// What the products of queries and keys are divided by. Empty for the root of the head size.
  std::optional<double> score_divisor;
  bool fused_attention = false;
  bool fused_feed_forward = false;
  bool projection_bias = false;
  /// Empty for the same as `projection_bias`.
  std::optional<bool> output_bias;
  bool feed_forward_bias = false;
  bool qk_norm = false;
  bool output_norms = false;
  bool interleaved = false;
  SlidingWindow window;
  RopeRules rope;
};

inline AttentionSpec& attention_of(BlockSpec& block) {
  return std::get<AttentionSpec>(block.mixer);
}

/// With one RoPE, in the blocks that `has_rope` picks.
ModelSpec read_rotary_decoder(const Config& config, const RotaryTraits& traits,
                              const BlockFilter& has_rope = all_blocks);

/// Its two steps, for a family that has several RoPEs.
ModelSpec read_decoder_without_rope(const Config& config, const RotaryTraits& traits);
void add_rope(ModelSpec& spec, const RopeSpec& rope, const RotaryTraits& traits,
              const BlockFilter& has_rope);

/// The smaller steps, for a family with other kinds of blocks. `read_decoder` gives each block
/// `mixer` and a dense feed-forward.
AttentionSpec read_attention(const Config& config, const RotaryTraits& traits);
ModelSpec read_decoder(const Config& config, const RotaryTraits& traits,
                       const decltype(BlockSpec::mixer)& mixer);
void add_frequencies(ModelSpec& spec, const RopeSpec& rope);

/// `layer_types`, each one of `known`. Empty if the config has none.
std::vector<std::string> read_layer_types(const Config& config, Index blocks,
                                          const std::vector<std::string_view>& known);

/// The blocks with RoPE, by `no_rope_layers` or `no_rope_layer_interval`.
BlockFilter read_rope_blocks(const Config& config, Index blocks);

/// Refuses `key` unless it is left out or is `json`: for what a model's own code lets vary, and
/// transformers builds in.
void require_setting(const Config& config, std::string_view key, std::string_view json);

/// Sets the KV heads and the head size from the keys that `config` has, and checks them.
void read_head_shape(const Config& config, std::string_view kv_heads_key,
                     std::string_view head_size_key, AttentionSpec& attention);

/// `sliding_window`, for all blocks. It is 4096 if left out, and off if null.
SlidingWindow read_window(const Config& config);

/// The same behind `use_sliding_window`, from block `max_window_layers` on.
SlidingWindow read_switched_window(const Config& config);

}  // namespace graft
