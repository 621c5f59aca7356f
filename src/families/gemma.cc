// Gemma 1: Llama with GELU, a scaled embedding, and norms whose weights are stored less 1.
#include "families/gemma_decoder.h"
#include "families/gguf/gemma_rules.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const bool attention_bias = config.flag("attention_bias", false);
  // The releases say "gelu" and mean its tanh form.
  const bool says_gelu = config.text("hidden_act", "gelu") == "gelu";
  const RotaryTraits traits{
      .vocabulary = 256000,
      .hidden = 3072,
      .width = 24576,
      .blocks = 28,
      .max_positions = 8192,
      .heads = 16,
      .num_kv_heads = 16,
      .head_size = 256,
      .tied_head = true,
      .function = says_gelu ? std::optional(Nonlinearity::GeluTanh) : std::nullopt,
      .projection_bias = attention_bias,
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  spec.norm.offset = 1;
  finish_gemma(config, spec);
  return spec;
}

const GgufFamily kGguf{
    .architecture = "gemma",
    .model_type = "gemma",
    .model_class = "GemmaForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kUnusualRope},
    .vocabulary = {.sources = {VocabularySource::Pieces},
                   .space_prefix = VocabularyRecipe::SpacePrefix::Off,
                   .overrides = {{.end_of_turn = 107}}},
    .always_tied = true,
};

}  // namespace

extern const Family kGemma{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
