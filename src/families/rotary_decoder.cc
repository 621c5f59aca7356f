#include "families/rotary_decoder.h"

#include <fmt/core.h>

#include <cmath>

#include "families/rope.h"

namespace graft {
namespace {

AttentionSpec read_attention(const Config& config, const RotaryTraits& traits, Index hidden) {
  const Index heads = config.size("num_attention_heads", 32);
  constexpr std::string_view kKeyHeads = "num_key_value_heads";
  const Index key_heads =
      config.is_null(kKeyHeads) ? heads : config.size(kKeyHeads, traits.key_heads.value_or(heads));
  if (heads % key_heads != 0) {
    config.refuse(kKeyHeads, fmt::format("and {} key heads cannot be shared evenly by {} heads",
                                         key_heads, heads));
  }
  const Index head_size =
      config.size("head_dim", traits.head_size.value_or(hidden / heads), kMaxHeadSize);
  if (head_size % 2 != 0) {
    config.refuse("head_dim", fmt::format("and RoPE cannot pair a head's {} columns", head_size));
  }
  return {.heads = heads,
          .key_heads = key_heads,
          .head_size = head_size,
          .rope = 0,
          .projection_bias = traits.projection_bias,
          .output_bias = traits.output_bias,
          .head_norms = traits.head_norms};
}

// One for each block.
std::vector<Index> read_windows(const Config& config, const SlidingWindow& window) {
  const Index blocks = config.size("num_hidden_layers", 32, kMaxBlocks);
  std::vector<Index> windows;
  if (!config.has("layer_types")) {
    for (Index block = 0; block < blocks; ++block) {
      windows.push_back(block >= window.first_block ? window.size : 0);
    }
    return windows;
  }
  for (const std::string& type : config.texts("layer_types")) {
    const bool slides = type == "sliding_attention";
    if (!slides && type != "full_attention" && type != "attention") {
      config.refuse("layer_types", fmt::format("and Graft does not implement '{:.100}'", type));
    }
    if (slides && window.size == 0) config.refuse("layer_types", "but no sliding window is in use");
    windows.push_back(slides ? window.size : 0);
  }
  if (std::ssize(windows) != blocks) {
    config.refuse("layer_types", fmt::format("but 'num_hidden_layers' is {}", blocks));
  }
  return windows;
}

}  // namespace

ModelSpec read_rotary_decoder(const Config& config, const RotaryTraits& traits) {
  const Index hidden = config.size("hidden_size", 4096);
  AttentionSpec attention = read_attention(config, traits, hidden);
  const RopeSpec rope = read_rope(config, attention.head_size,
                                  config.size("max_position_embeddings", traits.max_positions));
  attention.scale =
      static_cast<float>(rope.magnitude * rope.magnitude / std::sqrt(attention.head_size));
  const DenseFeedForwardSpec feed_forward{
      .width = config.size("intermediate_size", traits.width),
      .function = read_nonlinearity(config, "hidden_act", "silu"),
      .bias = traits.feed_forward_bias};

  ModelSpec spec{.vocabulary = config.size("vocab_size", traits.vocabulary),
                 .hidden = hidden,
                 .max_positions = rope.max_positions,
                 .tied_head = config.flag("tie_word_embeddings", false),
                 .norm = {.epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6))},
                 .rope_frequencies = {rope.frequencies}};
  for (const Index window : read_windows(config, traits.window)) {
    attention.window = window;
    spec.blocks.push_back({attention, feed_forward});
  }
  return spec;
}

SlidingWindow read_window(const Config& config) {
  if (config.is_null("sliding_window")) return {};
  return {.size = config.size("sliding_window", 4096)};
}

SlidingWindow read_switched_window(const Config& config) {
  if (!config.flag("use_sliding_window", false)) return {};
  return {read_window(config).size, config.integer("max_window_layers", 28)};
}

}  // namespace graft
