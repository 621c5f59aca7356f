// DeepSeek-V2: MLA, and softmax routing that may be limited to the best groups.
#include "families/deepseek_decoder.h"

namespace graft {
namespace {

RoutingRule read_softmax_routing(const Config& config) {
  require_setting(config, "scoring_func", R"("softmax")");
  require_setting(config, "norm_topk_prob", "false");
  RoutingRule rule =
      read_routing(config, {"n_routed_experts", 64, "num_experts"}, {"num_experts_per_tok"});
  const std::string method = config.text("topk_method", "greedy");
  if (method == "group_limited_greedy") {
    read_groups(config, 0, 0, rule);
  } else if (method != "greedy") {
    config.refuse("topk_method", "but this family has greedy and group_limited_greedy");
  }
  return rule;
}

ModelSpec read_spec(const Config& config) {
  if (config.flag("mlp_bias", false)) {
    config.refuse("mlp_bias", "but Graft's shared experts have no biases");
  }
  const RotaryTraits traits{
      .vocabulary = 102400,
      .width = 11008,
      .max_positions = 2048,
      .interleaved = true,
  };
  ModelSpec spec = read_mla_decoder(config, traits);
  add_deepseek_experts(config, {.width = 1407, .shared = 2}, read_softmax_routing(config), spec);
  return spec;
}

}  // namespace

extern const GgufFamily kDeepSeekV2Gguf;
extern const Family kDeepSeekV2{read_spec, kDeepSeekNames, &kDeepSeekV2Gguf};

}  // namespace graft
