#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "families/family.h"

namespace graft {

extern const Family kDeepSeekV2, kDeepSeekV3, kGemma, kGemma2, kGemma3, kGemma4, kGemma4Unified,
    kGlm, kGlm4, kGlm4Moe, kGpt2, kGptOss, kLlama, kLlama4, kMiniMaxM2, kMistral, kMixtral, kPhi3,
    kQwen2, kQwen2Moe, kQwen3, kQwen35, kQwen35Moe, kQwen3Moe, kQwen3Next, kQwen4, kQwen4Exp,
    kQwen4Moe, kSmolLm3;

namespace {

constexpr std::pair<std::string_view, const Family*> kFamilies[] = {
    {"deepseek_v2", &kDeepSeekV2},
    {"deepseek_v3", &kDeepSeekV3},
    {"gemma", &kGemma},
    {"gemma2", &kGemma2},
    {"gemma3_text", &kGemma3},
    {"gemma4_text", &kGemma4},
    {"gemma4_unified_text", &kGemma4Unified},
    {"glm", &kGlm},
    {"glm4", &kGlm4},
    {"glm4_moe", &kGlm4Moe},
    {"gpt2", &kGpt2},
    {"gpt_oss", &kGptOss},
    {"llama", &kLlama},
    {"llama4_text", &kLlama4},
    {"minimax_m2", &kMiniMaxM2},
    {"ministral", &kMistral},
    {"mistral", &kMistral},
    {"mixtral", &kMixtral},
    {"phi3", &kPhi3},
    {"qwen2", &kQwen2},
    {"qwen2_moe", &kQwen2Moe},
    {"qwen3", &kQwen3},
    {"qwen3_5_moe_text", &kQwen35Moe},
    {"qwen3_5_text", &kQwen35},
    {"qwen3_moe", &kQwen3Moe},
    {"qwen3_next", &kQwen3Next},
    {"qwen4_exp_text", &kQwen4Exp},
    {"qwen4_moe_text", &kQwen4Moe},
    {"qwen4_text", &kQwen4},
    {"smollm3", &kSmolLm3},
};

}  // namespace

std::span<const std::pair<std::string_view, const Family*>> all_families() { return kFamilies; }

const Family& find_family(const Config& config, std::string_view fallback) {
  const std::string wanted = config.text("model_type", fallback);
  std::string known;
  for (const auto& [type, family] : kFamilies) {
    if (type == wanted) return *family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", type);
  }
  config.refuse("model_type", "so the architecture is unknown; Graft runs " + known);
}

bool runs_in_f16(std::string_view model_type) {
  // Those of Gemma, Qwen2, GLM and gpt-oss are known to overflow it.
  constexpr std::array kFitting = {"gpt2", "llama", "mistral", "mixtral", "phi3", "qwen3"};
  return std::ranges::count(kFitting, model_type) > 0;
}

}  // namespace graft
