#include <fmt/core.h>

#include "families/family.h"

namespace graft {

extern const Family kGemma, kGemma2, kGemma3, kGemma4, kGemma4Unified, kGlm, kGlm4, kGpt2, kLlama,
    kMistral, kPhi3, kQwen2, kQwen3, kSmolLm3;

namespace {

constexpr std::pair<std::string_view, const Family*> kFamilies[] = {
    {"gemma", &kGemma},
    {"gemma2", &kGemma2},
    {"gemma3_text", &kGemma3},
    {"gemma4_text", &kGemma4},
    {"gemma4_unified_text", &kGemma4Unified},
    {"glm", &kGlm},
    {"glm4", &kGlm4},
    {"gpt2", &kGpt2},
    {"llama", &kLlama},
    {"ministral", &kMistral},
    {"mistral", &kMistral},
    {"phi3", &kPhi3},
    {"qwen2", &kQwen2},
    {"qwen3", &kQwen3},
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

}  // namespace graft
