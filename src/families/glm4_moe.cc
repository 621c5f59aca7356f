// GLM-4.5 and later: DeepSeek-V3's experts, with ordinary attention that rotates half of each head.
#include "families/deepseek_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 151552,
      .width = 10944,
      .blocks = 46,
      .max_positions = 131072,
      .heads = 96,
      .num_kv_heads = 8,
      .epsilon = 1e-5,
      .projection_bias = config.flag("attention_bias", false),
      .output_bias = false,
      .qk_norm = config.flag("use_qk_norm", false),
      .rope = {.rotary_fraction = 0.5},
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  add_deepseek_experts(config, {.dense_blocks = 1, .width = 1408},
                       read_sigmoid_routing(config, 128, 1, 1), spec);
  return spec;
}

}  // namespace

extern const GgufFamily kGlm4MoeGguf;
extern const Family kGlm4Moe{read_spec, kDeepSeekNames, &kGlm4MoeGguf};

}  // namespace graft
