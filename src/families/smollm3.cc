// SmolLM3: Llama, with some blocks that have no RoPE.
#include <fmt/core.h>

#include "families/rotary_decoder.h"

namespace graft {
namespace {

constexpr Index kBlocks = 36;

BlockFilter read_turning_blocks(const Config& config) {
  if (!config.has("no_rope_layers")) {
    const Index interval = config.size("no_rope_layer_interval", 4);
    return [interval](Index block) { return (block + 1) % interval != 0; };
  }
  // Despite its name, it has 1 for the blocks with RoPE.
  const std::vector<Index> has_rope = config.integers("no_rope_layers");
  const Index blocks = config.size("num_hidden_layers", kBlocks, kMaxBlocks);
  if (std::ssize(has_rope) < blocks) {
    config.refuse("no_rope_layers", fmt::format("but 'num_hidden_layers' is {}", blocks));
  }
  return [has_rope](Index block) { return has_rope[block] != 0; };
}

ModelSpec read_spec(const Config& config) {
  const BlockFilter turns = read_turning_blocks(config);
  const bool slides = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const bool attention_bias = config.flag("attention_bias", false);
  const RotaryTraits traits{
      .vocabulary = 128256,
      .hidden = 2048,
      .width = 11008,
      .blocks = kBlocks,
      .max_positions = 32768,
      .heads = 16,
      .key_heads = 4,
      .tied_head = true,
      .projection_bias = attention_bias,
      .output_bias = attention_bias,
      .feed_forward_bias = config.flag("mlp_bias", false),
      .window = {slides ? read_window(config).size : 0, std::not_fn(turns)},
      .rope = {.theta = 2e6},
  };
  return read_rotary_decoder(config, traits, turns);
}

}  // namespace

extern const Family kSmolLm3{read_spec, kRotaryNames};

}  // namespace graft
