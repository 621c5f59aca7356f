#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "platform/file.h"
#include "tokenizer/pieces.h"
#include "tokenizer/pipeline/added_tokens.h"
#include "tokenizer/tokenizer.h"

// The ways in which llama.cpp's converter lists a folder's tokens. `size` is the model's.

namespace graft {

/// A folder's tokenizer.json, as AutoTokenizer has it.
struct JsonVocabulary {
  /// The file's name.
  std::string source;
  Tokenizer tokenizer;
  /// Without the added tokens that follow the model's own.
  TokenId model_size = 0;
  std::map<TokenId, AddedToken> added;
  /// The texts of the tokens that the configs name or list.
  std::set<std::string> named;
};

/// From tokenizer.model's pieces. With `json_tokens`, the "added_tokens" of a tokenizer.json, only
/// tokens that are marked special are control tokens.
std::vector<Piece> list_pieces(const Path& folder, std::vector<Piece> pieces, std::int64_t size,
                               const Json* json_tokens);

/// Without scores or padding. Only named tokens are control tokens.
std::vector<Piece> list_as_pieces(const JsonVocabulary& vocabulary, std::int64_t size);

/// Without scores.
std::vector<Piece> list_merged_tokens(const JsonVocabulary& vocabulary, std::int64_t size);

}  // namespace graft
