// Mistral: a sliding window and no biases. With `layer_types`, transformers calls it Ministral.
#include "families/rotary_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 32000,
      .width = 14336,
      .max_positions = 131072,
      .num_kv_heads = 8,
      .window = read_window(config),
  };
  return read_rotary_decoder(config, traits);
}

}  // namespace

extern const GgufFamily kLlamaGguf;
extern const Family kMistral{read_spec, kRotaryNames, &kLlamaGguf};

}  // namespace graft
