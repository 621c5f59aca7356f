// Qwen3-Next: two fused projections feed Gated DeltaNet, key head by key head.
#include "families/hybrid_decoder.h"

namespace graft {
namespace {

constexpr ModuleNames kNames = kHybridNames.with({
    {Role::DeltaInput, "linear_attn.in_proj_qkvz"},
    {Role::DeltaRates, "linear_attn.in_proj_ba"},
});

ModelSpec read_spec(const Config& config) {
  GatedDeltaNetSpec delta = read_delta_rule(config);
  delta.fused_projections = delta.grouped_input = true;
  ModelSpec spec = read_hybrid_decoder(config, read_hybrid_traits(config), delta);
  const QwenExpertsTraits defaults{
      .experts = 512, .chosen = 10, .width = 512, .shared_width = 512, .renormalize = true};
  add_experts(spec, read_qwen_experts(config, defaults), read_qwen_sparse_blocks(config));
  return spec;
}

}  // namespace

extern const GgufFamily kQwen3NextGguf;
extern const Family kQwen3Next{read_spec, kNames, &kQwen3NextGguf};

}  // namespace graft
