// DeepSeek-V3 and R1: MLA, and sigmoid routing in groups with a selection bias.
#include "families/deepseek_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 129280,
      .hidden = 7168,
      .width = 18432,
      .blocks = 61,
      .max_positions = 4096,
      .heads = 128,
      .interleaved = !config.is_null("rope_interleave") && config.flag("rope_interleave", true),
  };
  ModelSpec spec = read_mla_decoder(config, traits);
  add_deepseek_experts(config, {.dense_blocks = 3, .width = 2048, .scale = 2.5},
                       read_sigmoid_routing(config, 256, 8, 4), spec);
  return spec;
}

}  // namespace

extern const GgufFamily kDeepSeekV3Gguf;
extern const Family kDeepSeekV3{read_spec, kDeepSeekNames, &kDeepSeekV3Gguf};

}  // namespace graft
