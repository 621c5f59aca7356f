// How GGUF holds gpt-oss.
#include "families/gguf/expert_rules.h"
#include "families/gguf/gemma_rules.h"

namespace graft {
namespace {

constexpr std::string_view kTruncate = "rope.scaling.yarn_truncate";

void write_keys(GgufWriting& out) {
  write_expert_width(out);
  write_windows(out, 2);
  if (out.metadata.contains(out.architecture + ".rope.scaling.original_context_length")) {
    out.set(kTruncate, GgufValue::flag(rope_settings(out.config).flag("truncate", true)));
  }
}

void read_keys(GgufReading& in) {
  in.set_size("intermediate_size", in.uniform("expert_feed_forward_length"));
  read_windows(in, 2, 128);
  // The files of the releases are older than this key, and the releases do not truncate.
  if (in.text("rope.scaling.type", "") == "yarn" && !in.has(kTruncate)) {
    in.set_flag("rope_parameters.truncate", false);
  }
}

// In transformers the gates and the ups take turns.
void separate_gates(const ModelSpec& /*spec*/, const ModuleSpec& module, GgufPlace& place) {
  if (module.role != Role::ExpertGateUp) return;
  const Index width = module.out / 2;
  place.form.outputs = {module.out, [width](Index row) { return row % width * 2 + row / width; }};
}

}  // namespace

extern const GgufFamily kGptOssGguf{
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

}  // namespace graft
