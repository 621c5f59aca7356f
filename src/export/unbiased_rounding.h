#pragma once

#include "formats/tensor_writer.h"

namespace graft {

/// Rounding to nearest would put most of a quantised weight that has changed a little back where it
/// was. So where `before` is stored in the block type that `tensor` is written in, a block that
/// changed little keeps its scales, and each value goes to the level above or below it with odds
/// that make its mean right. The draws follow from the tensor's name and the row alone. If `before`
/// has an `encode` of its own, that must give its blocks without loss.
void round_without_bias(OutputTensor& tensor, const OutputTensor& before);

}  // namespace graft
