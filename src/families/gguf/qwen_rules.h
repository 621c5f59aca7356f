#pragma once

#include "families/gguf/expert_rules.h"

namespace graft {

/// Qwen3.5's table, with or without experts, which later Qwens add to.
GgufFamily qwen35_gguf(std::string_view architecture, std::string_view model_type,
                       std::string_view model_class, bool has_experts);

}  // namespace graft
