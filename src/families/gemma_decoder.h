#pragma once

#include "families/rotary_decoder.h"

// What the generations of Gemma share.
namespace graft {

/// From Gemma 2 on, "post_attention_layernorm" is what it says.
inline constexpr ModuleNames kGemma2Names = kRotaryNames.with({
    {Role::MixerOutputNorm, "post_attention_layernorm"},
    {Role::FeedForwardNorm, "pre_feedforward_layernorm"},
    {Role::FeedForwardOutputNorm, "post_feedforward_layernorm"},
});

/// What Gemma 2, 3 and 4 have in common. Unless `layer_types` says otherwise, each `period`th block
/// sees all tokens, and the others slide, by default over `window`.
RotaryTraits read_gemma2_traits(const Config& config, Index period, Index window);

/// The root of `query_pre_attn_scalar`.
double read_score_divisor(const Config& config);

/// 0 if the key is null.
float read_soft_cap(const Config& config, std::string_view key, float fallback);

/// Scales the embedding by the root of its width, and refuses attention that looks ahead.
void finish_gemma(const Config& config, ModelSpec& spec);

/// Where a layer type's RoPE settings are.
struct LayerRopeSource {
  Config parent;
  std::string_view key;
  /// The default, if there is one.
  std::optional<double> theta;
};

/// Gives the sliding blocks one RoPE and the others another, in that order. The blocks of one type
/// have one head size.
void add_layer_ropes(const Config& config, const RotaryTraits& traits,
                     const LayerRopeSource& sliding, const LayerRopeSource& full, ModelSpec& spec);

}  // namespace graft
