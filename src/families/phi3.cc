// Phi-3, Phi-3.5 and Phi-4: fused projections, and RoPE that may rotate only part of a head.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const bool slides = config.has("sliding_window");
  if (slides && config.has("layer_types")) {
    config.refuse("layer_types", "but this family has its sliding window in every layer");
  }
  const RotaryTraits traits{
      .vocabulary = 32064,
      .hidden = 3072,
      .width = 8192,
      .max_positions = 4096,
      .epsilon = 1e-5,
      .fused_attention = true,
      .fused_feed_forward = true,
      .window = {slides ? read_window(config).size : 0},
      .rope = {.rotary_fraction = 1, .trained_length = 4096, .has_old_longrope_names = true},
  };
  return read_rotary_decoder(config, traits);
}

void write_keys(GgufWriting& out) {
  out.set_number("rope.freq_base", rope_base(out.config, 10000));
  const Index window = out.attention().window;
  out.set_size("attention.sliding_window", window);
  out.ignored_window = window;
}

void read_keys(GgufReading& in) {
  in.set("rope_parameters.rope_type", "default");
  in.set("rope_parameters.rope_theta", in.number("rope.freq_base", 10000));
  if (const Index window = in.size("attention.sliding_window", 0); window > 0) {
    in.set("sliding_window", window);
  }
}

const GgufFamily kGguf{
    .architecture = "phi3",
    .model_type = "phi3",
    .model_class = "Phi3ForCausalLM",
    .rules = {kSizes, kStatedHeadSize, {write_keys, read_keys}, kRopeColumns, kLongRope},
    .vocabulary = {.sources = {VocabularySource::MergesIfByteLevelClass,
                               VocabularySource::PiecesAndJsonTokens}},
};

}  // namespace

extern const Family kPhi3{read_spec, kRotaryNames, &kGguf};

}  // namespace graft
