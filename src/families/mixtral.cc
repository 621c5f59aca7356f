// Mixtral: Mistral, with experts in every block.
#include "families/routing.h"

namespace graft {
namespace {

ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 32000,
      .width = 14336,
      .max_positions = 131072,
      .num_kv_heads = 8,
      .epsilon = 1e-5,
      .window = {.size = config.has("sliding_window") ? read_window(config).size : 0,
                 .is_fixed = true},
      .rope = {.theta = 1e6},
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  RoutingRule routing =
      read_routing(config, {"num_local_experts", 8, "num_experts"}, {"num_experts_per_tok", 2});
  routing.renormalize = true;
  add_experts(spec, {.routing = routing, .width = config.size("intermediate_size", traits.width)});
  return spec;
}

}  // namespace

extern const GgufFamily kMixtralGguf;
extern const Family kMixtral{read_spec, kExpertNames, &kMixtralGguf};

}  // namespace graft
