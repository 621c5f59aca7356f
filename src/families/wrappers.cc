#include "families/wrappers.h"

#include <algorithm>
#include <array>

#include "families/gguf/family.h"

namespace graft {
namespace {

constexpr std::array kWrappers = {
    Wrapper{"gemma3", "model.language_model", "gemma3_text", true, true},
    Wrapper{"gemma4", "model.language_model", "gemma4_text", true},
    Wrapper{"gemma4_unified", "model.language_model", "gemma4_unified_text", true},
    Wrapper{"idefics3", "model.text_model", "llama", false},
    Wrapper{"llama4", "language_model.model", "llama4_text", false, false,
            "language_model.lm_head"},
    Wrapper{"llava", "model.language_model", "llama", false},
    Wrapper{"mistral3", "model.language_model", "mistral", true},
    Wrapper{"qwen3_5", "model.language_model", "qwen3_5_text", false},
    Wrapper{"qwen3_5_moe", "model.language_model", "qwen3_5_moe_text", false},
    Wrapper{"qwen4", "model.language_model", "qwen4_text", false},
    Wrapper{"qwen4_exp", "model.language_model", "qwen4_exp_text", false},
    Wrapper{"qwen4_moe", "model.language_model", "qwen4_moe_text", false},
    Wrapper{"smolvlm", "model.text_model", "llama", false},
};

}  // namespace

const Wrapper* find_wrapper(std::string_view type) {
  const auto* wrapper = std::ranges::find(kWrappers, type, &Wrapper::type);
  return wrapper == kWrappers.end() ? nullptr : wrapper;
}

const Wrapper* likely_wrapper(const Gguf& file, const Architecture& model) {
  if (!may_come_from_wrapper(file)) return nullptr;
  const GgufFamily& family = find_gguf_family(model);
  if (!family.often_wrapped) return find_wrapper(family.named_wrapper);
  // In these families only the small Gemma 3 were released without vision, and only they have so
  // few positions.
  constexpr Index kTextOnlyPositions = 32768;
  if (model.spec.max_positions <= kTextOnlyPositions) return nullptr;
  const auto* wrapper = std::ranges::find(kWrappers, model.family, &Wrapper::family);
  return wrapper == kWrappers.end() ? nullptr : wrapper;
}

}  // namespace graft
