// Llama 2 and 3, and the models that borrow their code, such as SmolLM2.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 32000,
      .width = 11008,
      .max_positions = 2048,
      .projection_bias = config.flag("attention_bias", false),
      .feed_forward_bias = config.flag("mlp_bias", false),
  };
  return read_rotary_decoder(config, traits);
}

}  // namespace

extern const GgufFamily kLlamaGguf{
    .architecture = "llama",
    .model_type = "llama",
    .model_class = "LlamaForCausalLM",
    .rules = {kSizes, kHeadSize, kVocabularySize, kBiases, kRope<10000>, kRopeColumns,
              kRopeDivisors},
    .vocabulary = llama_vocabulary(),
    .interleaved_rope = true,
    .named_wrapper = "mistral3",
};

extern const Family kLlama{read_spec, kRotaryNames, &kLlamaGguf};

}  // namespace graft
