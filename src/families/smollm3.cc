// SmolLM3: Llama, with some blocks that have no RoPE.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

constexpr Index kBlocks = 36;

ModelSpec read_spec(const Config& config) {
  const BlockFilter turns =
      read_turning_blocks(config, config.size("num_hidden_layers", kBlocks, kMaxBlocks));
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

constexpr std::string_view kRopePattern = "attention.rope_pattern";

// What llama.cpp runs, whatever the file says.
std::vector<Index> usual_rope_pattern(Index blocks) {
  std::vector<Index> turns;
  for (Index block = 1; block <= blocks; ++block) turns.push_back(block % 4 != 0 ? 1 : 0);
  return turns;
}

void write_rope_pattern(GgufWriting& out) {
  std::vector<Index> turns;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block) {
    turns.push_back(out.attention(block).rope >= 0 ? 1 : 0);
  }
  if (turns != usual_rope_pattern(std::ssize(turns))) {
    out.ignored.emplace_back("'no_rope_layers', and leaves RoPE out of every fourth block");
  }
  out.set(kRopePattern, GgufValue::array(GgufType::Bool, turns));
}

void read_rope_pattern(GgufReading& in) {
  in.set_sizes("no_rope_layers",
               in.has(kRopePattern) ? in.per_block(kRopePattern) : usual_rope_pattern(in.blocks()));
}

const GgufFamily kGguf{
    .architecture = "smollm3",
    .model_type = "smollm3",
    .model_class = "SmolLM3ForCausalLM",
    .rules = {kSizes,
              kStatedHeadSize,
              kVocabularySize,
              kBiases,
              kRope<2000000>,
              kRopeColumns,
              {write_rope_pattern, read_rope_pattern}},
    .vocabulary = llama_vocabulary(),
    .pairs_neighbours = true,
};

}  // namespace

extern const Family kSmolLm3{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
