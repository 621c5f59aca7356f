// MiniMax-M2: one norm over all heads' queries and one over their keys; sigmoid routing with a
// selection bias.
#include "families/gguf/expert_rules.h"
#include "families/routing.h"

namespace graft {
namespace {

constexpr ModuleNames kNames =
    kExpertNames.with({{Role::SelectionBias, "mlp.e_score_correction_bias"}});

constexpr Index kUsualHeadSize = 128;

// The published configs spell out what transformers builds in.
void refuse_other_designs(const Config& config) {
  require_setting(config, "scoring_func", R"("sigmoid")");
  require_setting(config, "use_routing_bias", "true");
  require_setting(config, "shared_intermediate_size", "0");
  require_setting(config, "use_qk_norm", "true");
  require_setting(config, "qk_norm_type", R"("per_layer")");
  require_setting(config, "sliding_window", "null");
  for (const Index type : config.integers("attn_type_list")) {
    if (type != 1) config.refuse("attn_type_list", "but this family has full attention (1) only");
  }
}

double read_rotary_fraction(const Config& config) {
  const Index head_size = config.size("head_dim", kUsualHeadSize, kMaxHeadSize);
  const Index columns = config.size("rotary_dim", head_size, head_size);
  if (config.has("rotary_dim") && columns % 2 != 0)
    config.refuse("rotary_dim", "but RoPE needs pairs");
  return static_cast<double>(columns) / static_cast<double>(head_size);
}

ModelSpec read_spec(const Config& config) {
  refuse_other_designs(config);
  const RotaryTraits traits{
      .vocabulary = 200064,
      .hidden = 3072,
      .width = 1536,
      .blocks = 62,
      .max_positions = 196608,
      .heads = 48,
      .num_kv_heads = 8,
      .head_size = kUsualHeadSize,
      .qk_norm = true,
      .rope = {.theta = 5e6, .rotary_fraction = read_rotary_fraction(config)},
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  for (BlockSpec& block : spec.blocks) attention_of(block).norms_span_heads = true;

  RoutingRule routing =
      read_routing(config, {"num_local_experts", 256, "num_experts"}, {"num_experts_per_tok", 8});
  routing.scores = RoutingRule::Scores::Sigmoid;
  routing.renormalize = true;
  add_experts(spec, {.routing = routing,
                     .width = config.size("intermediate_size", traits.width),
                     .selection_bias = true});
  return spec;
}

const GgufFamily kGguf{
    .architecture = "minimax-m2",
    .model_type = "minimax_m2",
    .model_class = "MiniMaxM2ForCausalLM",
    .rules = {kSparseSizes<1536>,
              kHeadSize,
              kRope<5000000>,
              kRopeColumns,
              kLocalExperts,
              kSigmoidRouting,
              {write_expert_width, read_repeated_width}},
    .vocabulary = {.preferred_pre_tokenizers = {"minimax-m2"}},
};

}  // namespace

extern const Family kMiniMaxM2{read_spec, kNames, &kGguf};

}  // namespace graft
