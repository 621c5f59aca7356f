// Mixtral: Mistral, with experts in every block.
#include "families/gguf/expert_rules.h"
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

bool has_experts(const Gguf& file) {
  return file.integer(file.text("general.architecture") + ".expert_count", 0) > 0;
}

const GgufFamily kGguf{
    .architecture = "llama",
    .model_type = "mixtral",
    .model_class = "MixtralForCausalLM",
    .rules = {kSparseSizes<14336>,
              kStatedHeadSize,
              kVocabularySize,
              kRope<1000000>,
              kRopeColumns,
              kRopeDivisors,
              kLocalExperts,
              {nullptr, read_repeated_width}},
    .vocabulary = llama_vocabulary(),
    .interleaved_rope = true,
    .claims = has_experts,
};

}  // namespace

extern const Family kMixtral{read_spec, kExpertNames, &kGguf};

}  // namespace graft
