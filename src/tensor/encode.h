#pragma once

#include <span>

#include "tensor/dtype.h"

namespace graft {

/// What `encode_values` does for GGUF's block types. Q8_0 rounds as GGUF defines it. The others
/// search for the least squared error, and give the same bytes on every machine.
void encode_blocks(DType type, std::span<const float> values, std::byte* stored);

/// Throws InputError unless all `values` are finite, and small enough to square.
void check_quantizable(DType type, std::span<const float> values);

}  // namespace graft
