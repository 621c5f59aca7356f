// Gemma 3: Gemma 2 with norms on queries and keys in place of the cap on their scores, and one RoPE
// for the sliding blocks and another for the rest.
#include "families/gemma_decoder.h"
#include "families/gguf/gemma_rules.h"

namespace graft {
namespace {

// In older configs `rope_scaling` is for the full layers alone.
LayerRopeSource find_full_rope(const Config& config) {
  const Config parameters = config.section("rope_parameters");
  const double theta = config.positive("rope_theta", 1e6);
  if (!config.is_set("rope_scaling")) return {parameters, "full_attention", theta};
  if (parameters.has("full_attention")) {
    config.refuse("rope_scaling", "but 'rope_parameters' has the same job; keep one of them");
  }
  if (!config.section("rope_scaling").has("rope_type")) {
    config.refuse("rope_scaling", "which transformers ignores in this family without 'rope_type'");
  }
  return {config, "rope_scaling", theta};
}

ModelSpec read_spec(const Config& config) {
  refuse_per_layer_config(config);
  if (config.has("attn_logit_softcapping")) {
    config.refuse("attn_logit_softcapping",
                  "which transformers ignores in this family; set it to null");
  }
  RotaryTraits traits = read_gemma2_traits(config, config.size("sliding_window_pattern", 6), 4096);
  traits.vocabulary = 262208;
  traits.max_positions = 131072;
  traits.score_divisor = read_score_divisor(config);
  traits.qk_norm = true;

  ModelSpec spec = read_decoder_without_rope(config, traits);
  const LayerRopeSource sliding{config.section("rope_parameters"), "sliding_attention",
                                config.positive("rope_local_base_freq", 1e4)};
  add_layer_ropes(config, traits, sliding, find_full_rope(config), spec);
  spec.logit_soft_cap = read_soft_cap(config, "final_logit_softcapping", 0);
  spec.norm.offset = 1;
  finish_gemma(config, spec);
  return spec;
}

// Ollama's converter spells some keys otherwise, leaves some out and gets one wrong. Its runtime
// mends them by the number of blocks, and so do we.
void mend_ollamas_keys(GgufReading& in) {
  const double full_base = in.number("rope.global.freq_base", 1e6);
  in.assume("rope.freq_base_swa", in.number("rope.local.freq_base", 1e4));
  if (in.has("rope.freq_base")) return;
  in.assume("rope.freq_base", full_base);
  in.assume("attention.layer_norm_rms_epsilon", 1e-6);
  if (in.size("attention.sliding_window", 0) >= in.size("context_length")) return;
  const Index blocks = in.blocks();
  if (blocks == 26) in.correct("final_logit_softcapping", 0);
  if (blocks == 34 || blocks == 48 || blocks == 62) in.assume("rope.scaling.factor", 8);
}

constexpr GgufRule kWindows = {[](GgufWriting& out) { write_windows(out, 6); },
                               [](GgufReading& in) {
                                 read_windows(in, 6, 0);
                                 read_query_scale(in, 62);
                               }};

const GgufFamily kGguf{
    .architecture = "gemma3",
    .model_type = "gemma3_text",
    .model_class = "Gemma3ForCausalLM",
    .rules = {{nullptr, mend_ollamas_keys}, kSizes, kHeadSize, kBiases, kTwoRopesAndCap, kWindows},
    .vocabulary = {.sources = {VocabularySource::Pieces, VocabularySource::Merges},
                   .space_prefix = VocabularyRecipe::SpacePrefix::Off},
    .often_wrapped = true,
};

}  // namespace

extern const Family kGemma3{read_spec, kGemma2Names, &kGguf};

}  // namespace graft
