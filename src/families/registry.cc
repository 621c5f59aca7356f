#include <fmt/core.h>

#include "families/family.h"

namespace graft {

extern const Family kGpt2, kLlama, kMistral, kQwen2, kQwen3;

namespace {

constexpr std::pair<std::string_view, const Family*> kFamilies[] = {
    {"gpt2", &kGpt2},       {"llama", &kLlama}, {"ministral", &kMistral},
    {"mistral", &kMistral}, {"qwen2", &kQwen2}, {"qwen3", &kQwen3},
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
