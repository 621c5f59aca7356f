#include "families/hybrid_decoder.h"

#include <fmt/core.h>

namespace graft {

RotaryTraits read_hybrid_traits(const Config& config) {
  require_setting(config, "attn_output_gate", "true");
  require_setting(config, "use_sliding_window", "false");
  return {.vocabulary = 151936,
          .hidden = 2048,
          .width = 5632,
          .blocks = 48,
          .max_positions = 32768,
          .heads = 16,
          .num_kv_heads = 2,
          .head_size = 256,
          .projection_bias = config.flag("attention_bias", false),
          .qk_norm = true,
          .rope = {.rotary_fraction = 0.25}};
}

GatedDeltaNetSpec read_delta_rule(const Config& config) {
  const GatedDeltaNetSpec delta{
      .num_k_heads = config.size("linear_num_key_heads", 16),
      .value_heads = config.size("linear_num_value_heads", 32),
      .key_size = config.size("linear_key_head_dim", 128, kMaxDeltaHeadSize),
      .value_size = config.size("linear_value_head_dim", 128, kMaxDeltaHeadSize),
      .taps = config.size("linear_conv_kernel_dim", 4, kMaxTaps),
      .function = read_nonlinearity(config, "hidden_act", "silu")};
  if (delta.value_heads % delta.num_k_heads != 0) {
    config.refuse("linear_num_key_heads",
                  fmt::format("and {} key heads cannot be shared evenly by {} value heads",
                              delta.num_k_heads, delta.value_heads));
  }
  return delta;
}

ModelSpec read_hybrid_decoder(const Config& config, const RotaryTraits& traits,
                              const GatedDeltaNetSpec& delta,
                              std::vector<std::string_view> attention_types) {
  constexpr std::string_view kLinear = "linear_attention";
  refuse_per_layer_config(config);
  AttentionSpec attention = read_attention(config, traits);
  attention.output_gate = true;
  ModelSpec spec = read_decoder(config, traits, attention);
  spec.norm.offset = 1;
  // On text, the three axes of multimodal RoPE have the same position.
  add_rope(spec, read_rope(config, traits.rope, attention.head_size, spec.max_positions), traits,
           all_blocks);

  const Index blocks = std::ssize(spec.blocks);
  attention_types.push_back(kLinear);
  const std::vector<std::string> types = read_layer_types(config, blocks, attention_types);
  const Index interval = types.empty() ? config.size("full_attention_interval", 4) : 0;
  for (Index block = 0; block < blocks; ++block) {
    if (types.empty() ? (block + 1) % interval != 0 : types[block] == kLinear) {
      spec.blocks[block].mixer = delta;
    }
  }
  return spec;
}

}  // namespace graft
