#include "families/f16_families.h"

#include <algorithm>
#include <array>

namespace graft {

bool runs_in_f16(std::string_view model_type) {
  // Those of Gemma, Qwen2, GLM and gpt-oss are known to overflow it.
  constexpr std::array kFamilies = {"gpt2", "llama", "mistral", "mixtral", "phi3", "qwen3"};
  return std::ranges::count(kFamilies, model_type) > 0;
}

}  // namespace graft
