// SmolLM3: Llama, with some blocks that have no RoPE.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

constexpr Index kBlocks = 36;

ModelSpec read_spec(const Config& config) {
  const BlockFilter has_rope =
      read_rope_blocks(config, config.size("num_hidden_layers", kBlocks, kMaxBlocks));
  const bool slides = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const RotaryTraits traits{
      .vocabulary = 128256,
      .hidden = 2048,
      .width = 11008,
      .blocks = kBlocks,
      .max_positions = 32768,
      .heads = 16,
      .num_kv_heads = 4,
      .tied_head = true,
      .projection_bias = config.flag("attention_bias", false),
      .feed_forward_bias = config.flag("mlp_bias", false),
      .window = {slides ? read_window(config).size : 0, std::not_fn(has_rope)},
      .rope = {.theta = 2e6},
  };
  return read_rotary_decoder(config, traits, has_rope);
}

const GgufFamily kGguf{
    .architecture = "smollm3",
    .model_type = "smollm3",
    .model_class = "SmolLM3ForCausalLM",
    .rules = {kSizes, kStatedHeadSize, kVocabularySize, kBiases, kRope<2000000>, kRopeColumns,
              kRopeBlocks},
    .vocabulary = llama_vocabulary(),
    .interleaved_rope = true,
};

}  // namespace

extern const Family kSmolLm3{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
