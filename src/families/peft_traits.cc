#include "families/peft_traits.h"

namespace graft {

bool declares_transposed_experts(const Architecture& architecture) {
  return architecture.family == "gpt_oss";
}

}  // namespace graft
