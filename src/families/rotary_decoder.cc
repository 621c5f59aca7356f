#include "families/rotary_decoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/json.h"

namespace graft {
namespace {

// RoPE's `magnitude` is on both the queries and the keys.
float score_scale(const RotaryTraits& traits, Index head_size, double magnitude) {
  return static_cast<float>(magnitude * magnitude /
                            traits.score_divisor.value_or(std::sqrt(head_size)));
}

void read_windows(const Config& config, const SlidingWindow& window, ModelSpec& spec) {
  constexpr std::string_view kSliding = "sliding_attention";
  const Index blocks = std::ssize(spec.blocks);
  const std::vector<std::string> types =
      read_layer_types(config, blocks, {kFullAttention, kSliding});
  for (Index block = 0; block < blocks; ++block) {
    const bool usually_slides = window.size > 0 && window.applies_to(block);
    const bool slides = types.empty() ? usually_slides : types[block] == kSliding;
    if (slides && window.size == 0) config.refuse("layer_types", "but no sliding window is in use");
    if (window.is_fixed && slides != usually_slides) {
      config.refuse("layer_types", "but this family has its sliding window in every layer");
    }
    attention_of(spec.blocks[block]).window = slides ? window.size : 0;
  }
}

}  // namespace

std::vector<std::string> read_layer_types(const Config& config, Index blocks,
                                          const std::vector<std::string_view>& known) {
  if (!config.has("layer_types")) return {};
  std::vector<std::string> types = config.texts("layer_types");
  for (std::string& type : types) {
    // Older spellings.
    if (type == "attention") type = kFullAttention;
    if (type == "mamba") type = "linear_attention";
    if (type == "qwen_sparse_attention" || type == "deepseek_sparse_attention" ||
        type == "minimax_m3_sparse") {
      type = "indexed_attention";
    }
    if (std::ranges::find(known, type) == known.end()) {
      config.refuse("layer_types",
                    fmt::format("and Graft does not implement '{:.100}' for this family", type));
    }
  }
  if (std::ssize(types) != blocks) {
    config.refuse("layer_types", fmt::format("but 'num_hidden_layers' is {}", blocks));
  }
  return types;
}

BlockFilter read_rope_blocks(const Config& config, Index blocks) {
  if (!config.is_set("no_rope_layers")) {
    const Index interval = config.size("no_rope_layer_interval", 4);
    return [interval](Index block) { return (block + 1) % interval != 0; };
  }
  // Despite its name, it has 1 for the blocks with RoPE.
  const std::vector<Index> has_rope = config.integers("no_rope_layers");
  if (std::ssize(has_rope) < blocks) {
    config.refuse("no_rope_layers", fmt::format("but 'num_hidden_layers' is {}", blocks));
  }
  return [has_rope](Index block) { return has_rope[block] != 0; };
}

void require_setting(const Config& config, std::string_view key, std::string_view json) {
  if (config.has(key) && config.json().at(key) != parse_json(json, key)) {
    config.refuse(key,
                  fmt::format("but transformers and Graft run this family only with {}", json));
  }
}

AttentionSpec read_attention(const Config& config, const RotaryTraits& traits) {
  const Index hidden = config.size("hidden_size", traits.hidden);
  const Index heads = config.size("num_attention_heads", traits.heads);
  constexpr std::string_view kKeyHeads = "num_key_value_heads";
  AttentionSpec attention{
      .heads = heads,
      .num_kv_heads = config.is_null(kKeyHeads) ? heads : traits.num_kv_heads.value_or(heads),
      .head_size = traits.head_size.value_or(hidden / heads),
      .fused_projection = traits.fused_attention,
      .projection_bias = traits.projection_bias,
      .output_bias = traits.output_bias.value_or(traits.projection_bias),
      .qk_norm = traits.qk_norm,
      .interleaved = traits.interleaved};
  read_head_shape(config, kKeyHeads, "head_dim", attention);
  attention.scale = score_scale(traits, attention.head_size, 1);
  return attention;
}

void read_head_shape(const Config& config, std::string_view kv_heads_key,
                     std::string_view head_size_key, AttentionSpec& attention) {
  attention.num_kv_heads = config.size(kv_heads_key, attention.num_kv_heads);
  if (attention.heads % attention.num_kv_heads != 0) {
    config.refuse(kv_heads_key, fmt::format("and {} KV heads cannot be shared evenly by {} heads",
                                            attention.num_kv_heads, attention.heads));
  }
  attention.head_size = config.size(head_size_key, attention.head_size, kMaxHeadSize);
  if (attention.head_size % 2 != 0) {
    config.refuse(head_size_key,
                  fmt::format("and RoPE cannot pair a head's {} columns", attention.head_size));
  }
}

ModelSpec read_decoder(const Config& config, const RotaryTraits& traits,
                       const decltype(BlockSpec::mixer)& mixer) {
  const DenseFeedForwardSpec feed_forward{
      .width = config.size("intermediate_size", traits.width),
      .function =
          traits.function ? *traits.function : read_nonlinearity(config, "hidden_act", "silu"),
      .bias = traits.feed_forward_bias,
      .fused_projection = traits.fused_feed_forward};

  ModelSpec spec{
      .vocabulary = config.size("vocab_size", traits.vocabulary),
      .hidden = config.size("hidden_size", traits.hidden),
      .max_positions = config.size("max_position_embeddings", traits.max_positions),
      .tied_head = config.flag("tie_word_embeddings", traits.tied_head),
      .norm = {.epsilon = static_cast<float>(config.positive("rms_norm_eps", traits.epsilon))}};
  const Index blocks = config.size("num_hidden_layers", traits.blocks, kMaxBlocks);
  spec.blocks.assign(blocks, {mixer, feed_forward, traits.output_norms});
  return spec;
}

ModelSpec read_decoder_without_rope(const Config& config, const RotaryTraits& traits) {
  ModelSpec spec = read_decoder(config, traits, read_attention(config, traits));
  read_windows(config, traits.window, spec);
  return spec;
}

void add_rope(ModelSpec& spec, const RopeSpec& rope, const RotaryTraits& traits,
              const BlockFilter& has_rope) {
  for (Index block = 0; block < std::ssize(spec.blocks); ++block) {
    if (!has_rope(block)) continue;
    AttentionSpec& attention = attention_of(spec.blocks[block]);
    attention.rope = static_cast<int>(spec.rope_frequencies.size());
    // A norm after RoPE would undo a factor that is moved to the scores.
    if (2 * std::ssize(rope.frequencies) == attention.head_size && !attention.unit_heads) {
      attention.scale = score_scale(traits, attention.head_size, rope.magnitude);
    } else {
      attention.rope_magnitude = static_cast<float>(rope.magnitude);
    }
  }
  add_frequencies(spec, rope);
}

void add_frequencies(ModelSpec& spec, const RopeSpec& rope) {
  spec.rope_frequencies.push_back(rope.frequencies);
  spec.long_rope = rope.long_rope;
  spec.max_positions = std::max(spec.max_positions, rope.max_positions);
}

ModelSpec read_rotary_decoder(const Config& config, const RotaryTraits& traits,
                              const BlockFilter& has_rope) {
  refuse_per_layer_config(config);
  ModelSpec spec = read_decoder_without_rope(config, traits);
  const Index head_size = attention_of(spec.blocks.front()).head_size;
  add_rope(spec, read_rope(config, traits.rope, head_size, spec.max_positions), traits, has_rope);
  return spec;
}

SlidingWindow read_window(const Config& config) {
  if (config.is_null("sliding_window")) return {};
  return {.size = config.size("sliding_window", 4096)};
}

SlidingWindow read_switched_window(const Config& config) {
  if (!config.flag("use_sliding_window", false)) return {};
  const Index first = config.integer("max_window_layers", 28);
  return {read_window(config).size, [first](Index block) { return block >= first; }};
}

}  // namespace graft
