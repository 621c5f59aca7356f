// Qwen2 and Qwen2.5: queries, keys and values always have biases.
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
      .projection_bias = true,
      .output_bias = false,
      .window = read_switched_window(config),
  };
  return read_rotary_decoder(config, traits);
}

const GgufFamily kGguf{
    .architecture = "qwen2",
    .model_type = "qwen2",
    .model_class = "Qwen2ForCausalLM",
    .rules = {kSizes, kStatedHeadSize, kRope<10000>, kReadRopeColumns},
    .vocabulary = {.sources = {VocabularySource::Pieces, VocabularySource::Merges}},
};

}  // namespace

extern const Family kQwen2{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
