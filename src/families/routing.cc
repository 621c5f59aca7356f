#include "families/routing.h"

#include <fmt/core.h>

#include <algorithm>

namespace graft {
namespace {

Index read_count(const Config& config, const CountKey& count, Index limit) {
  if (count.alias.empty() || !config.has(count.alias)) {
    return config.size(count.key, count.fallback, limit);
  }
  const Index value = config.size(count.alias, 0, limit);
  if (config.integer(count.key, value) != value) {
    config.refuse(count.key, fmt::format("but '{}' means the same and is {}", count.alias, value));
  }
  return value;
}

}  // namespace

RoutingRule read_routing(const Config& config, const CountKey& experts, const CountKey& chosen) {
  const RoutingRule rule{.experts = read_count(config, experts, kMaxExperts),
                         .chosen = read_count(config, chosen, kMaxChosenExperts)};
  if (rule.chosen > rule.experts) {
    config.refuse(chosen.key, fmt::format("and a token cannot take {} of {} experts", rule.chosen,
                                          rule.experts));
  }
  return rule;
}

void read_groups(const Config& config, Index groups, Index chosen_groups, RoutingRule& rule) {
  rule.groups = config.size("n_group", groups, kMaxExperts);
  if (rule.experts % rule.groups != 0) {
    config.refuse("n_group", fmt::format("and {} experts cannot form {} equal groups", rule.experts,
                                         rule.groups));
  }
  const Index members = rule.experts / rule.groups;
  if (members < 2 && rule.group_score == RoutingRule::GroupScore::TopTwoSum) {
    config.refuse("n_group", "so a group has one expert, but it is scored by its best two");
  }
  rule.chosen_groups = config.size("topk_group", chosen_groups, kMaxExperts);
  if (rule.chosen_groups > rule.groups) {
    config.refuse("topk_group", fmt::format("and a token cannot take {} of {} groups",
                                            rule.chosen_groups, rule.groups));
  }
  if (rule.chosen > rule.chosen_groups * members) {
    config.refuse("num_experts_per_tok",
                  fmt::format("but 'topk_group' leaves a token only {} experts to choose from",
                              rule.chosen_groups * members));
  }
}

Index read_size_or_none(const Config& config, std::string_view key, Index fallback, Index limit) {
  const Index value = config.integer(key, fallback);
  if (value < 0 || value > limit)
    config.refuse(key, fmt::format("but must be from 0 to {}", limit));
  return value;
}

void add_experts(ModelSpec& spec, ExpertsSpec experts, const BlockFilter& sparse) {
  for (Index block = 0; block < std::ssize(spec.blocks); ++block) {
    if (!sparse(block)) continue;
    auto& feed_forward = spec.blocks[block].feed_forward;
    experts.gate.function = std::get<DenseFeedForwardSpec>(feed_forward).function;
    feed_forward = experts;
  }
}

ExpertsSpec read_qwen_experts(const Config& config, const QwenExpertsTraits& traits) {
  ExpertsSpec layer{.routing = read_routing(config, {"num_experts", traits.experts, traits.alias},
                                            {"num_experts_per_tok", traits.chosen}),
                    .width = config.size("moe_intermediate_size", traits.width)};
  layer.routing.renormalize = config.flag("norm_topk_prob", traits.renormalize);
  constexpr std::string_view kShared = "shared_expert_intermediate_size";
  if (traits.shared_width == 0) {
    require_setting(config, kShared, "0");
  } else {
    layer.shared_width = config.size(kShared, traits.shared_width);
    layer.shared_weight = true;
  }
  return layer;
}

BlockFilter read_qwen_sparse_blocks(const Config& config) {
  const Index step = config.size("decoder_sparse_step", 1);
  return [step, dense = config.integers("mlp_only_layers")](Index block) {
    return (block + 1) % step == 0 && std::ranges::find(dense, block) == dense.end();
  };
}

}  // namespace graft
