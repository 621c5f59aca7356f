// Phi-3, Phi-3.5 and Phi-4: fused projections, and RoPE that may turn only part of a head.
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
      .rope = {.turned_share = 1, .trained_length = 4096, .has_old_longrope_names = true},
  };
  return read_rotary_decoder(config, traits);
}

}  // namespace

extern const Family kPhi3{read_spec, kRotaryNames};

}  // namespace graft
