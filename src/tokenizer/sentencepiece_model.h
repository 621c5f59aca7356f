#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "platform/file.h"
#include "tokenizer/pieces.h"

namespace graft {

inline constexpr std::size_t kMaxSentencePieceBytes = std::size_t{64} << 20;

/// A tokenizer.model of the type BPE.
struct SentencePieceModel {
  /// Each is UTF-8, and none is empty.
  std::vector<Piece> pieces;
  bool byte_fallback = false;
  /// "unk_token", "bos_token" and "eos_token", unless it was trained without one.
  std::map<std::string, std::string> named_tokens;
  bool adds_space_prefix = true;
  bool trims_spaces = true;
  /// The name of its rule for rewriting characters, such as "nmt_nfkc". Empty if it has none.
  std::string normalization;
};

/// Throws InputError, beginning with `source`, for a broken file and for any other type of model.
SentencePieceModel parse_sentencepiece_model(std::string_view bytes, std::string_view source);

SentencePieceModel read_sentencepiece_model(const Path& file);

}  // namespace graft
