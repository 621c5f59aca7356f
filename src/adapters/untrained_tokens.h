#pragma once

#include <vector>

#include "formats/lazy_tensor.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// What a head's rows show of the tokens that pre-training never had as a target.
struct UntrainedTokens {
  /// In ascending order.
  std::vector<TokenId> ids;
  /// The RMS distance of all rows from their mean.
  double spread = 0;
};

/// The special, marker and spare tokens whose row of `head`, [vocabulary, hidden], is about equal
/// to another such row, to the mean row or to zero. No hidden state can single such a token out.
/// Reads those tokens' rows and a sample of the others.
UntrainedTokens find_untrained_tokens(const LazyTensor& head, const Tokenizer& tokenizer);

}  // namespace graft
