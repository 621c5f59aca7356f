#pragma once

#include <cstdint>

namespace graft {

using TokenId = std::int32_t;

/// The label of a token that is not trained, as transformers writes it.
inline constexpr TokenId kNoLabel = -100;

}  // namespace graft
