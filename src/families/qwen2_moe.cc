// Qwen1.5-MoE and Qwen2-MoE: Qwen2, with experts beside a shared one that has its own weight.
#include "families/routing.h"

namespace graft {
namespace {

// Unlike Qwen2's, it is in every other block before `max_window_layers`.
SlidingWindow read_alternating_window(const Config& config) {
  const Index end = config.integer("max_window_layers", 28);
  return {read_switched_window(config).size,
          [end](Index block) { return block % 2 == 0 && block < end; }};
}

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 151936,
      .hidden = 2048,
      .width = 5632,
      .blocks = 24,
      .max_positions = 32768,
      .heads = 16,
      .num_kv_heads = 16,
      .projection_bias = config.flag("qkv_bias", true),
      .output_bias = false,
      .window = read_alternating_window(config),
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  add_experts(
      spec,
      read_qwen_experts(config, {.experts = 60, .chosen = 4, .width = 1408, .shared_width = 5632}),
      read_qwen_sparse_blocks(config));
  return spec;
}

}  // namespace

extern const GgufFamily kQwen2MoeGguf;
extern const Family kQwen2Moe{read_spec, kExpertNames, &kQwen2MoeGguf};

}  // namespace graft
