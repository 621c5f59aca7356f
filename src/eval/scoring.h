#pragma once

#include "data/batching.h"
#include "model/decoder.h"

namespace graft {

/// The mean loss over the rows' trained tokens. `on_row` gets each row's log-probabilities.
double score_rows(Decoder& decoder, const Dataset& data, std::span<const std::int64_t> rows,
                  Index micro_batch_tokens, FunctionRef<void(std::span<const float>)> on_row);

}  // namespace graft
