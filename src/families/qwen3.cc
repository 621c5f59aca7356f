// Qwen3: queries and keys are normalised head by head.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 151936,
      .width = 22016,
      .max_positions = 32768,
      .num_kv_heads = 32,
      .head_size = 128,
      .projection_bias = config.flag("attention_bias", false),
      .qk_norm = true,
      .window = read_switched_window(config),
  };
  return read_rotary_decoder(config, traits);
}

const GgufFamily kGguf{
    .architecture = "qwen3",
    .model_type = "qwen3",
    .model_class = "Qwen3ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kRope<10000>, kReadRopeColumns},
    .vocabulary = {.sources = {VocabularySource::Pieces, VocabularySource::Merges}},
};

}  // namespace

extern const Family kQwen3{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
