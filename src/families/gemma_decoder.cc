#include "families/gemma_decoder.h"

#include <algorithm>
#include <cmath>

namespace graft {

RotaryTraits read_gemma2_traits(const Config& config, Index period, Index window) {
  if (config.is_null("sliding_window")) {
    config.refuse("sliding_window", "but this family's sliding layers need a size");
  }
  const bool attention_bias = config.flag("attention_bias", false);
  return {.hidden = 2304,
          .width = 9216,
          .blocks = 26,
          .heads = 8,
          .num_kv_heads = 4,
          .head_size = 256,
          .tied_head = true,
          .function = read_nonlinearity(config, "hidden_activation", "gelu_pytorch_tanh"),
          .projection_bias = attention_bias,
          .output_norms = true,
          .window = {config.size("sliding_window", window),
                     [period](Index block) { return (block + 1) % period != 0; }}};
}

double read_score_divisor(const Config& config) {
  constexpr std::string_view kKey = "query_pre_attn_scalar";
  const double scalar = config.positive(kKey, 256);
  if (scalar < 1e-6 || scalar > 1e12) config.refuse(kKey, "but must be from 1e-6 to 1e12");
  return std::sqrt(scalar);
}

float read_soft_cap(const Config& config, std::string_view key, float fallback) {
  if (!config.has(key)) return config.is_null(key) ? 0 : fallback;
  const double cap = config.number(key);
  if (cap < 1e-6 || cap > 1e12) config.refuse(key, "but must be null, or from 1e-6 to 1e12");
  return static_cast<float>(cap);
}

void finish_gemma(const Config& config, ModelSpec& spec) {
  // "vision" looks ahead only within images.
  constexpr std::string_view kAhead = "use_bidirectional_attention";
  if (config.is_set(kAhead) && !(config.is_text(kAhead) && config.text(kAhead, "") == "vision")) {
    config.refuse(kAhead, "but Graft's attention is causal");
  }
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden));
}

void add_layer_ropes(const Config& config, const RotaryTraits& traits,
                     const LayerRopeSource& sliding, const LayerRopeSource& full, ModelSpec& spec) {
  const Config shared = config.section("rope_parameters");
  const auto refuse_shared = [](const Config& place, std::string_view key) {
    place.refuse(key, "but this family's RoPE settings belong under each layer type");
  };
  if (shared.text("rope_type", "default") != "default") refuse_shared(shared, "rope_type");
  if (shared.has("rope_theta")) refuse_shared(shared, "rope_theta");
  if (config.number("partial_rotary_factor", 1) != 1)
    refuse_shared(config, "partial_rotary_factor");

  const Index max_positions = spec.max_positions;
  for (const bool slides : {true, false}) {
    const auto is_of_type = [&](BlockSpec& block) {
      return (attention_of(block).window > 0) == slides;
    };
    const auto first = std::ranges::find_if(spec.blocks, is_of_type);
    if (first == spec.blocks.end()) continue;
    const auto& [parent, key, theta] = slides ? sliding : full;
    add_rope(spec,
             read_layer_rope(parent, key, theta, attention_of(*first).head_size, max_positions),
             traits, [&](Index block) { return is_of_type(spec.blocks[block]); });
  }
}

}  // namespace graft
