#pragma once

#include "families/routing.h"

// What DeepSeek's models share with those that borrow their parts: MLA, and experts
// beside shared ones after a few dense blocks.
namespace graft {

inline constexpr ModuleNames kDeepSeekNames = kExpertNames.with({
    {Role::QueryDown, "self_attn.q_a_proj"},
    {Role::QueryDownNorm, "self_attn.q_a_layernorm"},
    {Role::QueryUp, "self_attn.q_b_proj"},
    {Role::LatentDown, "self_attn.kv_a_proj_with_mqa"},
    {Role::LatentNorm, "self_attn.kv_a_layernorm"},
    {Role::LatentUp, "self_attn.kv_b_proj"},
    {Role::SelectionBias, "mlp.gate.e_score_correction_bias"},
    {Role::SharedGate, "mlp.shared_experts.gate_proj"},
    {Role::SharedUp, "mlp.shared_experts.up_proj"},
    {Role::SharedDown, "mlp.shared_experts.down_proj"},
});

/// With MLA and a dense feed-forward in every block.
ModelSpec read_mla_decoder(const Config& config, const RotaryTraits& traits);

/// transformers' defaults.
struct DeepSeekExpertsTraits {
  Index dense_blocks = 0;
  Index width = 0;
  Index shared = 1;
  double scale = 1;
};

/// Sigmoid scores in groups that count their best two. The arguments are the defaults.
RoutingRule read_sigmoid_routing(const Config& config, Index experts, Index groups,
                                 Index chosen_groups);

/// Sigmoid scores come with a selection bias.
void add_deepseek_experts(const Config& config, const DeepSeekExpertsTraits& traits,
                          RoutingRule routing, ModelSpec& spec);

}  // namespace graft
