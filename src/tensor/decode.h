#pragma once

#include <span>

#include "tensor/matrix.h"

namespace graft {

/// Decodes values that lie one after the other in the storage of `matrix`, whatever its type, from
/// any `Matrix::position` on.
void decode_run(const Matrix& matrix, Index position, std::span<float> values);

/// What `decode_values` does for GGUF's block types.
void decode_blocks(DType type, const std::byte* stored, std::span<float> values);

}  // namespace graft
