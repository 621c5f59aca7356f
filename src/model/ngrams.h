#pragma once

#include "model/block.h"

namespace graft {

/// Adds the embeddings of each token's n-grams to the streams, as far as each stream asks for them,
/// and a convolution of that over the earlier tokens.
void add_ngram_embeddings(Pass& pass, const BlockContext& block, const NgramSpec& spec,
                          Residual& streams);

}  // namespace graft
