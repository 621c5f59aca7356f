// Gemma 2: norms on both sides of each sublayer, a window in every other block, and soft caps on
// the scores and the logits.
#include "families/gemma_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  RotaryTraits traits = read_gemma2_traits(config, 2, 4096);
  traits.vocabulary = 256000;
  traits.max_positions = 8192;
  traits.score_divisor = read_score_divisor(config);

  ModelSpec spec = read_rotary_decoder(config, traits);
  const float score_cap = read_soft_cap(config, "attn_logit_softcapping", 50);
  for (BlockSpec& block : spec.blocks) attention_of(block).soft_cap = score_cap;
  spec.logit_soft_cap = read_soft_cap(config, "final_logit_softcapping", 30);
  spec.norm.offset = 1;
  finish_gemma(config, spec);
  return spec;
}

}  // namespace

extern const Family kGemma2{read_spec, kGemma2Names};

}  // namespace graft
