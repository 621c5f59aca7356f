#pragma once

#include "backend/recurrence.h"
#include "families/routing.h"

// What Qwen3-Next shares with its successors: most blocks mix by Gated DeltaNet and the
// others by gated attention, and norm weights are stored less 1.
namespace graft {

inline constexpr Index kMaxDeltaHeadSize = 1024;
inline constexpr Index kMaxTaps = Convolution::kMaxTaps;

/// With a projection for each of Gated DeltaNet's inputs.
inline constexpr ModuleNames kHybridNames = kExpertNames.with({
    {Role::DeltaInput, "linear_attn.in_proj_qkv"},
    {Role::DeltaGate, "linear_attn.in_proj_z"},
    {Role::DeltaStrength, "linear_attn.in_proj_b"},
    {Role::DeltaDecay, "linear_attn.in_proj_a"},
    {Role::DeltaConvolution, "linear_attn.conv1d"},
    {Role::DeltaDecayBias, "linear_attn.dt_bias"},
    {Role::DeltaDecayLog, "linear_attn.A_log"},
    {Role::DeltaNorm, "linear_attn.norm"},
    {Role::DeltaOutput, "linear_attn.out_proj"},
});

/// Qwen3-Next's defaults and attention.
RotaryTraits read_hybrid_traits(const Config& config);

/// The `linear_*` keys, `hidden_act` for the convolution, and SiLU for the gate.
GatedDeltaNetSpec read_delta_rule(const Config& config);

/// With a dense feed-forward in every block. `layer_types` calls the blocks without Gated DeltaNet
/// by one of `attention_types`.
ModelSpec read_hybrid_decoder(const Config& config, const RotaryTraits& traits,
                              const GatedDeltaNetSpec& delta,
                              std::vector<std::string_view> attention_types = {kFullAttention});

}  // namespace graft
