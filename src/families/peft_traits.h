#pragma once

#include "families/architecture.h"

namespace graft {

/// Whether transformers' class for the experts has `is_transposed` set. PEFT lays out its factors
/// by that, and not every class whose weights are [experts, in, out] has it.
bool declares_transposed_experts(const Architecture& architecture);

}  // namespace graft
