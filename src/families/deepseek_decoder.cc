#include "families/deepseek_decoder.h"

#include <fmt/core.h>

#include <cmath>

namespace graft {
namespace {

// transformers does not pass `rms_norm_eps` to these norms.
constexpr float kLatentEpsilon = 1e-6F;

MlaSpec read_mla(const Config& config, const RotaryTraits& traits) {
  const Index heads = config.size("num_attention_heads", traits.heads);
  constexpr std::string_view kKeyHeads = "num_key_value_heads";
  if (config.size(kKeyHeads, heads) != heads) {
    config.refuse(kKeyHeads, fmt::format("but MLA has a key for each of its {} heads", heads));
  }
  const MlaSpec latent{
      .heads = heads,
      .query_rank = config.is_null("q_lora_rank") ? 0 : config.size("q_lora_rank", 1536),
      .kv_lora_rank = config.size("kv_lora_rank", 512, kMaxHeadSize),
      .qk_nope_head_dim = config.size("qk_nope_head_dim", 128, kMaxHeadSize),
      .qk_rope_head_dim = config.size("qk_rope_head_dim", 64, kMaxHeadSize),
      .value_size = config.size("v_head_dim", 128, kMaxHeadSize),
      .rope = 0,
      .interleaved = traits.interleaved,
      .bias = config.flag("attention_bias", false),
      .epsilon = kLatentEpsilon};
  if (latent.qk_rope_head_dim % 2 != 0) config.refuse("qk_rope_head_dim", "but RoPE needs pairs");
  return latent;
}

}  // namespace

ModelSpec read_mla_decoder(const Config& config, const RotaryTraits& traits) {
  refuse_per_layer_config(config);
  MlaSpec latent = read_mla(config, traits);
  ModelSpec spec = read_decoder(config, traits, latent);
  read_layer_types(config, std::ssize(spec.blocks), {kFullAttention});

  const RopeSpec rope = read_rope(config, traits.rope, latent.qk_rope_head_dim, spec.max_positions);
  const double sharpening = read_whole_head_magnitude(config);
  latent.scale = static_cast<float>(sharpening * sharpening /
                                    std::sqrt(latent.qk_nope_head_dim + latent.qk_rope_head_dim));
  latent.rope_magnitude = static_cast<float>(rope.magnitude);
  for (BlockSpec& block : spec.blocks) block.mixer = latent;
  add_frequencies(spec, rope);
  return spec;
}

RoutingRule read_sigmoid_routing(const Config& config, Index experts, Index groups,
                                 Index chosen_groups) {
  require_setting(config, "scoring_func", R"("sigmoid")");
  require_setting(config, "topk_method", R"("noaux_tc")");
  RoutingRule rule = read_routing(config, {"n_routed_experts", experts, "num_local_experts"},
                                  {"num_experts_per_tok", 8});
  rule.scores = RoutingRule::Scores::Sigmoid;
  rule.group_score = RoutingRule::GroupScore::TopTwoSum;
  rule.renormalize = !config.is_null("norm_topk_prob") && config.flag("norm_topk_prob", true);
  read_groups(config, groups, chosen_groups, rule);
  return rule;
}

void add_deepseek_experts(const Config& config, const DeepSeekExpertsTraits& traits,
                          RoutingRule routing, ModelSpec& spec) {
  require_setting(config, "moe_layer_freq", "1");
  routing.scale = static_cast<float>(config.positive("routed_scaling_factor", traits.scale));
  const Index width = config.size("moe_intermediate_size", traits.width);
  const Index shared =
      read_size_or_none(config, "n_shared_experts", traits.shared, Config::kMaxSize / width);
  const Index first = read_size_or_none(config, "first_k_dense_replace", traits.dense_blocks);
  add_experts(spec,
              {.routing = routing,
               .width = width,
               .selection_bias = routing.scores == RoutingRule::Scores::Sigmoid,
               .shared_width = shared * width},
              [first](Index block) { return block >= first; });
}

}  // namespace graft
