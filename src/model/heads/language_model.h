#pragma once

#include "model/block.h"

namespace graft {

enum class HeadOutput : std::uint8_t { Logprobs, Logits };

/// Fills `result`, which has a row for each of the batch's outputs, from the last hidden states.
void run_language_model_head(Pass& pass, const BlockContext& outer, const BlockState& state,
                             HeadOutput output, const Matrix& result);

}  // namespace graft
