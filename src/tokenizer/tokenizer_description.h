#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/pipeline/spec.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// A tokenizer that came without a tokenizer.json, in terms from which one can be written.
struct TokenizerDescription {
  /// Where a vocabulary of pieces puts a space before text.
  enum class SpacePrefix : std::uint8_t {
    Never,
    /// At the start and after each added token.
    Always,
    /// The same, unless a space is there.
    UnlessPresent,
    /// Only at the start, unless a space is there.
    FirstUnlessPresent
  };

  /// Its tokens include the added ones.
  BpeSpec model;
  std::map<TokenId, AddedToken> added_tokens;
  /// Otherwise spaces become U+2581.
  bool is_byte_level = false;
  /// NFC.
  bool composes = false;
  /// Drops spaces at both ends, and leaves one of each run.
  bool trims_spaces = false;
  SpacePrefix space_prefix = SpacePrefix::Never;
  /// Regular expressions whose matches are cut out, one after the other.
  std::vector<std::string> cuts;
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  /// "bos_token" and so on. Each is an added token.
  std::map<std::string, std::string> named_tokens;
};

/// Throws InputError, beginning with `source`.
Tokenizer make_tokenizer(TokenizerDescription description, std::string_view source);

/// The text of a tokenizer.json that gives the same ids. Throws as `make_tokenizer` does.
std::string write_tokenizer_json(const TokenizerDescription& description, std::string_view source);

}  // namespace graft
