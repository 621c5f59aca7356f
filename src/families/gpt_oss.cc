// gpt-oss: attention with sinks and, in every other block, a window; experts with biases and a
// clamped gate.
#include "families/routing.h"

namespace graft {
namespace {

constexpr ModuleNames kNames = [] {
  ModuleNames names = kExpertNames.with({
      {Role::AttentionSinks, "self_attn.sinks"},
      {Role::Router, "mlp.router"},
  });
  names.transposed_experts = true;
  return names;
}();

constexpr std::string_view kDefaultRope = R"({
  "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
})";

ModelSpec read_spec(const Config& config) {
  if (config.is_null("sliding_window")) {
    config.refuse("sliding_window", "but this family's sliding layers need a size");
  }
  require_setting(config, "hidden_act", R"("silu")");
  const bool attention_bias = config.flag("attention_bias", true);
  const RotaryTraits traits{
      .vocabulary = 201088,
      .hidden = 2880,
      .width = 2880,
      .blocks = 36,
      .max_positions = 131072,
      .heads = 64,
      .num_kv_heads = 8,
      .head_size = 64,
      .epsilon = 1e-5,
      .projection_bias = attention_bias,
      .output_bias = attention_bias,
      .window = {config.size("sliding_window", 128), [](Index block) { return block % 2 == 0; }},
      .rope = {.theta = 150000, .default_settings = kDefaultRope},
  };
  ModelSpec spec = read_rotary_decoder(config, traits);
  for (BlockSpec& block : spec.blocks) attention_of(block).sinks = true;

  // A softmax over the chosen logits is the softmax over all, renormalised.
  RoutingRule routing =
      read_routing(config, {"num_local_experts", 128, "num_experts"}, {"num_experts_per_tok", 4});
  routing.renormalize = true;
  add_experts(spec,
              {.routing = routing,
               .width = config.size("intermediate_size", traits.width),
               .gate = {.interleaved = true,
                        .limit = static_cast<float>(config.positive("swiglu_limit", 7)),
                        .sharpness = static_cast<float>(config.positive("swiglu_alpha", 1.702))},
               .bias = true});
  return spec;
}

}  // namespace

extern const GgufFamily kGptOssGguf;
extern const Family kGptOss{read_spec, kNames, &kGptOssGguf};

}  // namespace graft
