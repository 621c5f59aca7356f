// gpt-oss: attention with sinks and, in every other block, a window; experts with biases and a
// clamped gate.
#include "families/gguf/expert_rules.h"
#include "families/gguf/gemma_rules.h"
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
      .projection_bias = config.flag("attention_bias", true),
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

// How GGUF holds gpt-oss.

constexpr std::string_view kTruncate = "rope.scaling.yarn_truncate";

void write_keys(GgufWriting& out) {
  write_expert_width(out);
  write_windows(out, 2);
  if (out.metadata.contains(out.architecture + ".rope.scaling.original_context_length")) {
    out.set(kTruncate, GgufValue::flag(rope_settings(out.config).flag("truncate", true)));
  }
}

void read_keys(GgufReading& in) {
  in.set("intermediate_size", in.uniform("expert_feed_forward_length"));
  read_windows(in, 2, 128);
  // The files of the releases are older than this key, and the releases do not truncate.
  if (in.text("rope.scaling.type", "") == "yarn" && !in.has(kTruncate)) {
    in.set("rope_parameters.truncate", false);
  }
}

// In transformers the gates and the ups take turns.
void separate_gates(const ModelSpec& /*spec*/, const ModuleSpec& module, GgufPlace& place) {
  if (module.role != Role::ExpertGateUp) return;
  const Index width = module.out / 2;
  place.form.outputs = {module.out, [width](Index row) { return row % width * 2 + row / width; }};
}

const GgufFamily kGguf{
    .architecture = "gpt-oss",
    .model_type = "gpt_oss",
    .model_class = "GptOssForCausalLM",
    .rules = {kSparseSizes<2880>,
              kHeadSize,
              kBiases,
              kRope<150000>,
              kLocalExperts,
              {write_keys, read_keys}},
    .vocabulary = {.preferred_pre_tokenizers = {"gpt-4o"}},
    .names = {kNormAfterAttention},
    .adjust = separate_gates,
};

}  // namespace

extern const Family kGptOss{read_spec, kNames, &kGguf};

}  // namespace graft
