// Qwen3.5 and Qwen3.6: Qwen3-Next with separate projections, and either no experts or experts in
// every block.
#include "families/hybrid_decoder.h"

namespace graft {
namespace {

ModelSpec read_blocks(const Config& config, RotaryTraits traits) {
  if (read_nonlinearity(config, "output_gate_type", "silu") != Nonlinearity::Silu) {
    config.refuse("output_gate_type", "but this family's Gated DeltaNet uses silu");
  }
  traits.vocabulary = 248320;
  return read_hybrid_decoder(config, traits, read_delta_rule(config));
}

ModelSpec read_dense_spec(const Config& config) {
  RotaryTraits traits = read_hybrid_traits(config);
  traits.hidden = 4096;
  traits.width = 12288;
  traits.blocks = 32;
  traits.num_kv_heads = 4;
  return read_blocks(config, traits);
}

ModelSpec read_experts_spec(const Config& config) {
  require_setting(config, "norm_topk_prob", "true");
  require_setting(config, "decoder_sparse_step", "1");
  require_setting(config, "mlp_only_layers", "[]");
  RotaryTraits traits = read_hybrid_traits(config);
  traits.blocks = 40;
  ModelSpec spec = read_blocks(config, traits);
  const QwenExpertsTraits defaults{
      .experts = 256, .chosen = 8, .width = 512, .shared_width = 512, .renormalize = true};
  add_experts(spec, read_qwen_experts(config, defaults));
  return spec;
}

}  // namespace

extern const GgufFamily kQwen35Gguf;
extern const Family kQwen35{read_dense_spec, kHybridNames, &kQwen35Gguf};
extern const GgufFamily kQwen35MoeGguf;
extern const Family kQwen35Moe{read_experts_spec, kHybridNames, &kQwen35MoeGguf};

}  // namespace graft
