// Qwen3-MoE: Qwen3, with experts and no shared one.
#include "families/routing.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 151936,
      .hidden = 2048,
      .width = 6144,
      .blocks = 24,
      .max_positions = 32768,
      .num_kv_heads = 4,
      .projection_bias = config.flag("attention_bias", false),
      .qk_norm = true,
      // In every block, whatever `max_window_layers` says.
      .window = {.size = read_switched_window(config).size, .is_fixed = true},
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  const QwenExpertsTraits defaults{
      .experts = 128, .chosen = 8, .width = 768, .alias = "num_local_experts"};
  add_experts(spec, read_qwen_experts(config, defaults), read_qwen_sparse_blocks(config));
  return spec;
}

}  // namespace

extern const GgufFamily kQwen3MoeGguf;
extern const Family kQwen3Moe{read_spec, kExpertNames, &kQwen3MoeGguf};

}  // namespace graft
