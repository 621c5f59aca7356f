// How GGUF holds the Qwens that have experts or Gated DeltaNet.
#include "families/gguf/expert_rules.h"

namespace graft {
namespace {

constexpr std::string_view kSharedWidth = "expert_shared_feed_forward_length";
constexpr std::string_view kRecurrent = "attention.recurrent_layers";
constexpr std::string_view kInterval = "full_attention_interval";
constexpr std::string_view kSections = "rope.dimension_sections";

void write_experts(GgufWriting& out) {
  write_expert_counts(out);
  write_expert_width(out);
  // Qwen3-MoE has no shared expert, but some of its configs give it a width of 0.
  if (out.experts().shared_width > 0 || out.config.has("shared_expert_intermediate_size")) {
    out.set_size(kSharedWidth, out.experts().shared_width);
  }
}

// The architecture alone says whether the weights are renormalised.
template <bool kRenormalizes, bool kHasShared>
void read_experts(GgufReading& in) {
  read_expert_counts(in, "num_experts");
  in.set("moe_intermediate_size", read_expert_width(in));
  in.set("norm_topk_prob", kRenormalizes);
  const Index shared = in.size(kSharedWidth, 0);
  if (kHasShared) {
    in.set("shared_expert_intermediate_size",
           shared > 0 ? shared : in.uniform("feed_forward_length"));
  } else if (in.any_block_has("ffn_up_shexp.weight")) {
    in.refuse(kSharedWidth, "but this family has no shared expert");
  }
}

template <bool kRenormalizes, bool kHasShared>
constexpr GgufRule kExperts = {write_experts, read_experts<kRenormalizes, kHasShared>};

void write_delta_rule(GgufWriting& out) {
  std::vector<Index> recurrent;
  const GatedDeltaNetSpec* delta = nullptr;
  for (const BlockSpec& block : out.spec.blocks) {
    const auto* own = std::get_if<GatedDeltaNetSpec>(&block.mixer);
    recurrent.push_back(own != nullptr ? 1 : 0);
    if (own != nullptr) delta = own;
  }
  if (delta == nullptr) out.refuse_layers("is a Gated DeltaNet");
  out.set(kRecurrent, GgufValue::array(GgufType::Bool, recurrent));
  out.set_size(kInterval, out.config.size(kInterval, 4));
  out.set_size("ssm.conv_kernel", delta->taps);
  out.set_size("ssm.state_size", delta->key_size);
  out.set_size("ssm.group_count", delta->num_k_heads);
  out.set_size("ssm.time_step_rank", delta->value_heads);
  out.set_size("ssm.inner_size", delta->values());
  if (delta->key_size != delta->value_size) {
    out.warnings.emplace_back(
        "llama.cpp loads only models whose 'linear_value_head_dim' is their 'linear_key_head_dim'");
  }
}

void read_layer_types(GgufReading& in) {
  const Index interval = in.size(kInterval, 4);
  if (interval == 0) in.refuse(kInterval, "but must be at least 1");
  std::vector<Index> recurrent = all_but_every(in.blocks(), interval);
  if (in.has(kRecurrent)) recurrent = in.per_block(kRecurrent);
  in.set("layer_types", layer_types(recurrent, "linear_attention"));
}

void read_delta_rule(GgufReading& in) {
  read_layer_types(in);
  const Index heads = in.size("ssm.time_step_rank");
  const Index values = in.size("ssm.inner_size");
  if (heads == 0 || values % heads != 0) {
    in.refuse("ssm.time_step_rank", "but must be a number of heads that divides ssm.inner_size");
  }
  in.set("linear_conv_kernel_dim", in.size("ssm.conv_kernel"));
  in.set("linear_key_head_dim", in.size("ssm.state_size"));
  in.set("linear_num_key_heads", in.size("ssm.group_count"));
  in.set("linear_num_value_heads", heads);
  in.set("linear_value_head_dim", values / heads);
}

// Which pairs rotate with an image's time, height and width. In text all three are the position.
void write_sections(GgufWriting& out) {
  std::vector<Index> sections = rope_settings(out.config).integers("mrope_section");
  if (sections.empty()) sections = {11, 11, 10};
  sections.resize(4);
  out.set(kSections, GgufValue::array(GgufType::I32, sections));
}

void read_sections(GgufReading& in) {
  std::vector<Index> sections = in.sizes(kSections);
  if (sections.size() == 4 && sections.back() == 0) sections.pop_back();
  if (sections.size() != 3) in.refuse(kSections, "but must be three sizes and a zero");
  in.set("rope_parameters.mrope_section", sections);
}

void read_qkv_bias(GgufReading& in) { in.set("qkv_bias", in.any_block_has("attn_q.bias")); }

constexpr GgufRule kDeltaRule = {write_delta_rule, read_delta_rule};

GgufFamily dense_qwen35_gguf() {
  GgufFamily family = qwen35_gguf("qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM", false);
  // Every llama.cpp loads these layers apart, and only the latest loads them joined.
  family.joins = {{"attn_qkv_gate", Role::DeltaInput, Role::DeltaGate, false},
                  {"ssm_beta_alpha", Role::DeltaStrength, Role::DeltaDecay, false}};
  return family;
}

}  // namespace

GgufFamily qwen35_gguf(std::string_view architecture, std::string_view model_type,
                       std::string_view model_class, bool has_experts) {
  GgufFamily family{.architecture = architecture,
                    .model_type = model_type,
                    .model_class = model_class,
                    .rules = {has_experts ? kSparseSizes<0> : kSizes,
                              kHeadSize,
                              kBiases,
                              kRope<10000>,
                              kRopeColumns,
                              {write_sections, read_sections},
                              kDeltaRule},
                    .often_wrapped = true,
                    .names = {kNormAfterAttention},
                    .tiles_heads = true};
  if (has_experts) family.rules.push_back(kExperts<true, true>);
  return family;
}

extern const GgufFamily kQwen2MoeGguf{
    .architecture = "qwen2moe",
    .model_type = "qwen2_moe",
    .model_class = "Qwen2MoeForCausalLM",
    .rules = {kSparseSizes<5632>,
              kStatedHeadSize,
              {nullptr, read_qkv_bias},
              kRope<10000>,
              kReadRopeColumns,
              kExperts<false, true>},
};

extern const GgufFamily kQwen3MoeGguf{
    .architecture = "qwen3moe",
    .model_type = "qwen3_moe",
    .model_class = "Qwen3MoeForCausalLM",
    .rules = {kSparseSizes<6144>, kStatedHeadSize, kBiases, kRope<10000>, kReadRopeColumns,
              kExperts<true, false>},
};

extern const GgufFamily kQwen3NextGguf{
    .architecture = "qwen3next",
    .model_type = "qwen3_next",
    .model_class = "Qwen3NextForCausalLM",
    .rules = {kSparseSizes<5632>, kHeadSize, kBiases, kRope<10000>, kRopeColumns, kDeltaRule,
              kExperts<true, true>},
    .names = {kNormAfterAttention},
};

extern const GgufFamily kQwen35Gguf = dense_qwen35_gguf();
extern const GgufFamily kQwen35MoeGguf =
    qwen35_gguf("qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", true);

}  // namespace graft
