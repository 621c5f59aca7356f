#pragma once

#include "data/dataset.h"
#include "generate/generator.h"

namespace graft {

/// The fraction of the rows in which the greedy answer to every trained turn, after the row's own
/// history, is that turn. `data` must have kept its turns.
double exact_match(const Dataset& data, const ChatFormatSource& chat, Generator& generator,
                   const ActiveAdapter& adapter, Reporter& reporter);

}  // namespace graft
