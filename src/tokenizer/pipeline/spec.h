#pragma once

#include <vector>

#include "base/token.h"
#include "tokenizer/pipeline/added_tokens.h"
#include "tokenizer/pipeline/bpe.h"
#include "tokenizer/pipeline/decoder.h"
#include "tokenizer/pipeline/normalizer.h"
#include "tokenizer/pipeline/pre_tokenizer.h"

namespace graft {

/// A tokenizer as plain data, whichever file described it. Every string is valid UTF-8.
struct TokenizerSpec {
  /// One that is not in the vocabulary takes the next free id. Of two with the same text, the
  /// later one's flags hold.
  std::vector<AddedToken> added_tokens;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  BpeSpec model;
  /// What `add_special_tokens` puts around a text.
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  DecoderSpec decoder;
};

}  // namespace graft
