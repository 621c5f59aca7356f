#pragma once

#include <string_view>

#include "families/rotary_decoder.h"

// What the families with experts share: module names, and the checks on routing.
namespace graft {

inline constexpr ModuleNames kExpertNames = kRotaryNames.with({
    {Role::Router, "mlp.gate"},
    {Role::ExpertGateUp, "mlp.experts.gate_up_proj"},
    {Role::ExpertDown, "mlp.experts.down_proj"},
    {Role::SharedGate, "mlp.shared_expert.gate_proj"},
    {Role::SharedUp, "mlp.shared_expert.up_proj"},
    {Role::SharedDown, "mlp.shared_expert.down_proj"},
    {Role::SharedWeight, "mlp.shared_expert_gate"},
});

/// A key, and transformers' default for it: 0 if it has none.
struct CountKey {
  std::string_view key;
  Index fallback = 0;
  /// Another spelling that transformers takes.
  std::string_view alias;
};

/// Softmax over all experts, with no groups and the weights as they are.
RoutingRule read_routing(const Config& config, const CountKey& experts, const CountKey& chosen);

/// Adds `n_group` and `topk_group`, with these defaults, to a rule that has its `group_score`.
void read_groups(const Config& config, Index groups, Index chosen_groups, RoutingRule& rule);

/// A size that may be 0, for none.
Index read_size_or_none(const Config& config, std::string_view key, Index fallback,
                        Index limit = Config::kMaxSize);

/// Puts `experts` in place of the dense feed-forward in the blocks that `sparse` picks. They take
/// its activation function.
void add_experts(ModelSpec& spec, ExpertsSpec experts, const BlockFilter& sparse = all_blocks);

/// Qwen's defaults.
struct QwenExpertsTraits {
  Index experts = 0;
  Index chosen = 0;
  Index width = 0;
  /// 0 if the family has no shared expert.
  Index shared_width = 0;
  bool renormalize = false;
  /// For `num_experts`.
  std::string_view alias;
};

ExpertsSpec read_qwen_experts(const Config& config, const QwenExpertsTraits& traits);

/// `decoder_sparse_step` and `mlp_only_layers`.
BlockFilter read_qwen_sparse_blocks(const Config& config);

}  // namespace graft
