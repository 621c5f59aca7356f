// Gemma 2: norms on both sides of each sublayer, a window in every other block, and soft caps on
// the scores and the logits.
#include "families/gemma_decoder.h"
#include "families/gguf/gemma_rules.h"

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

void write_keys(GgufWriting& out) {
  out.set_number("attn_logit_softcapping", out.attention().soft_cap);
  out.set_number("final_logit_softcapping", out.spec.logit_soft_cap);
  if (out.attention().soft_cap == 0 || out.spec.logit_soft_cap == 0) {
    out.config.refuse(
        out.attention().soft_cap == 0 ? "attn_logit_softcapping" : "final_logit_softcapping",
        spell_options("but llama.cpp always caps this family's logits; export it with @format=hf"));
  }
  write_windows(out, 2);
}

void read_keys(GgufReading& in) {
  read_soft_cap(in, "attn_logit_softcapping", 50);
  read_soft_cap(in, "final_logit_softcapping", 30);
  read_windows(in, 2, 4096);
  read_query_scale(in, 46);
}

const GgufFamily kGguf{
    .architecture = "gemma2",
    .model_type = "gemma2",
    .model_class = "Gemma2ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kUnusualRope, {write_keys, read_keys}},
    .vocabulary = {.sources = {VocabularySource::Pieces},
                   .space_prefix = VocabularyRecipe::SpacePrefix::Off},
    .always_tied = true,
};

}  // namespace

extern const Family kGemma2{read_spec, kGemma2Names, &kGguf};

}  // namespace graft
