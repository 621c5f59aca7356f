#pragma once

#include <string_view>

namespace graft {

/// Whether the activations of the family's released models are known to fit F16.
bool runs_in_f16(std::string_view model_type);

}  // namespace graft
