// How GGUF holds DeepSeek V2 and V3, and GLM-4-MoE, which routes as V3 does.
#include <cmath>

#include "families/gguf/expert_rules.h"

namespace graft {
namespace {

constexpr std::string_view kScaleKey = "rope.scaling.yarn_log_multiplier";

// To llama.cpp the narrow vector is the one head of keys and values.
void write_mla(GgufWriting& out) {
  const auto& mla = std::get<MlaSpec>(out.spec.blocks.front().mixer);
  out.set_size("attention.head_count", mla.heads);
  out.set_size("attention.head_count_kv", 1);
  if (mla.query_rank > 0) out.set_size("attention.q_lora_rank", mla.query_rank);
  out.set_size("attention.kv_lora_rank", mla.kv_lora_rank);
  out.set_size("attention.key_length", mla.kv_lora_rank + mla.qk_rope_head_dim);
  out.set_size("attention.value_length", mla.kv_lora_rank);
  out.set_size("attention.key_length_mla", mla.qk_nope_head_dim + mla.qk_rope_head_dim);
  out.set_size("attention.value_length_mla", mla.value_size);
  out.set_size("rope.dimension_count", mla.qk_rope_head_dim);
  if (mla.epsilon != out.spec.norm.epsilon) {
    out.warnings.emplace_back("llama.cpp ignores that MLA's norms do not take 'rms_norm_eps'");
  }
}

// The files from before attn_k_b have the heads' own sizes in place of the narrow vector's.
void read_mla(GgufReading& in) {
  const Index heads = in.uniform("attention.head_count");
  if (const Index num_kv_heads = in.uniform("attention.head_count_kv", heads);
      num_kv_heads != 1 && num_kv_heads != heads) {
    in.refuse("attention.head_count_kv", "but must be 1, or the number of heads");
  }
  in.set("num_key_value_heads", heads);
  in.set("q_lora_rank", nullptr);
  if (const Index rank = in.size("attention.q_lora_rank", 0); rank > 0) {
    in.set("q_lora_rank", rank);
  }
  in.set("kv_lora_rank", in.size("attention.kv_lora_rank"));
  const Index key = in.size("attention.key_length_mla", in.size("attention.key_length"));
  const Index rope_dim = in.size("rope.dimension_count");
  if (rope_dim >= key) in.refuse("rope.dimension_count", "but must be less than a key's length");
  in.set("qk_nope_head_dim", key - rope_dim);
  in.set("qk_rope_head_dim", rope_dim);
  in.set("v_head_dim", in.size("attention.value_length_mla", in.size("attention.value_length")));
}

void write_score_scale(GgufWriting& out) {
  const Config settings = rope_settings(out.config);
  if (settings.has("mscale_all_dim")) {
    out.set_number(kScaleKey, 0.1 * settings.number("mscale_all_dim"));
  }
  if (!settings.is_set("mscale_all_dim") &&
      out.metadata.contains(out.architecture + ".rope.scaling.original_context_length")) {
    settings.refuse("mscale_all_dim",
                    spell_options("but without it llama.cpp scales YaRN's scores otherwise "
                                  "than transformers does; export it with @format=hf"));
  }
}

// The file has one number for both, as they are equal in every release.
void read_score_scale(GgufReading& in) {
  const double scale = std::round(in.number(kScaleKey, 0) * 1e8) / 1e7;
  if (scale == 0) return;
  if (in.text("rope.scaling.type", "") != "yarn") in.refuse(kScaleKey, "but there is no YaRN");
  in.set("rope_parameters.mscale", scale);
  in.set("rope_parameters.mscale_all_dim", scale);
}

template <int DefaultWidth>
void write_sizes_and_experts(GgufWriting& out) {
  write_shared_sizes(out);
  out.set_size("feed_forward_length", out.config.size("intermediate_size", DefaultWidth));
  write_grouped_experts(out);
  if (out.experts().routing.renormalize) out.set("expert_weights_norm", GgufValue::flag(true));
}

void read_sizes_and_experts(GgufReading& in) {
  read_shared_sizes(in);
  in.set("intermediate_size", in.uniform("feed_forward_length"));
  read_grouped_experts(in);
}

void write_softmax_routing(GgufWriting& out) {
  if (out.config.has("scoring_func")) out.set_size("expert_gating_func", kSoftmaxScores);
  const RoutingRule& routing = out.experts().routing;
  if (routing.chosen_groups < routing.groups) {
    out.warnings.emplace_back(
        "llama.cpp scores a group of experts by its best two, where this model takes its best");
  }
}

void read_softmax_routing(GgufReading& in) {
  if (in.size("expert_gating_func", kSoftmaxScores) > kSoftmaxScores) {
    in.refuse("expert_gating_func", "but Graft scores experts by softmax, 1, or sigmoid, 2");
  }
  if (in.size("expert_weights_norm", 0) != 0) {
    in.refuse("expert_weights_norm", "but DeepSeek V2 does not renormalise its experts' weights");
  }
  if (in.any_block_has("exp_probs_b.bias")) {
    in.refuse("expert_gating_func", "but only a router of sigmoids, 2, has an exp_probs_b");
  }
  in.set("topk_method", in.size("expert_group_count", 1) > 1 ? "group_limited_greedy" : "greedy");
}

bool scores_by_sigmoid(const Gguf& file) {
  return file.integer("deepseek2.expert_gating_func", 0) == kSigmoidScores;
}

void write_glm_keys(GgufWriting& out) {
  write_grouped_experts(out);
  out.set("expert_weights_norm", GgufValue::flag(out.experts().routing.renormalize));
}

void read_glm_keys(GgufReading& in) {
  read_grouped_experts(in);
  in.set("use_qk_norm", in.any_block_has("attn_q_norm.weight"));
}

constexpr GgufRule kMla = {write_mla, read_mla};
constexpr GgufRule kScoreScale = {write_score_scale, read_score_scale};

}  // namespace

extern const GgufFamily kDeepSeekV2Gguf{
    .architecture = "deepseek2",
    .model_type = "deepseek_v2",
    .model_class = "DeepseekV2ForCausalLM",
    .rules = {{write_sizes_and_experts<11008>, read_sizes_and_experts},
              kVocabularySize,
              kMla,
              kRope<10000>,
              kScoreScale,
              {write_softmax_routing, read_softmax_routing}},
};

extern const GgufFamily kDeepSeekV3Gguf{
    .architecture = "deepseek2",
    .model_type = "deepseek_v3",
    .model_class = "DeepseekV3ForCausalLM",
    .rules = {{write_sizes_and_experts<18432>, read_sizes_and_experts},
              kVocabularySize,
              kMla,
              kRope<10000>,
              kScoreScale,
              kSigmoidRouting},
    .claims = scores_by_sigmoid,
};

extern const GgufFamily kGlm4MoeGguf{
    .architecture = "glm4moe",
    .model_type = "glm4_moe",
    .model_class = "Glm4MoeForCausalLM",
    .rules = {kSparseSizes<10944>,
              kStatedHeadSize,
              kBiases,
              kRope<10000>,
              kRopeColumns,
              kSigmoidRouting,
              {write_glm_keys, read_glm_keys}},
    .vocabulary = {.default_tokens = {{"bos", "[gMASK]"},
                                      {"eot", "<|user|>"},
                                      {"unk", "<|endoftext|>"},
                                      {"eom", "<|observation|>"}},
                   .preferred_pre_tokenizers = {"glm4"}},
    .names = {kNormAfterAttention},
};

}  // namespace graft
