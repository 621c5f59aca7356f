#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/text_range.h"
#include "base/token.h"
#include "tokenizer/pipeline/decoder.h"

namespace graft {

struct TokenizerSpec;

struct EncodeOptions {
  /// Apply the post-processor, which may add a begin token.
  bool add_special_tokens = false;
  /// Sorted ranges that came from a user. A token marked `special` that overlaps one stays text.
  std::span<const TextRange> literal;
};

/// A BPE tokenizer that gives the ids of the `tokenizers` library. Immutable, safe to use from many
/// threads, and cheap to copy.
class Tokenizer {
 public:
  /// `source` names where the description came from, in errors. Throws InputError.
  Tokenizer(TokenizerSpec spec, std::string_view source);

  /// From the text of a `tokenizer.json`. `source` names it in errors.
  static Tokenizer from_json(std::string_view json, std::string_view source);

  /// Throws InputError unless `text` is UTF-8.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options = {}) const;

  /// Always valid UTF-8. Ids without a token give nothing.
  std::string decode(std::span<const TokenId> ids, bool skip_special) const;

  /// One more than the largest id.
  TokenId size() const;
  std::optional<TokenId> find(std::string_view token) const;
  /// The token as the vocabulary spells it; empty if `id` has none.
  std::string_view token(TokenId id) const;
  /// What the token adds in the middle of a text, which may be part of a character.
  std::string token_bytes(TokenId id) const;
  bool is_special(TokenId id) const;

  /// Where `text` spells tokens marked `special`, in order.
  std::vector<TextRange> find_special(std::string_view text) const;

 private:
  friend class StreamDecoder;
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

/// Turns generated ids into text as they come, holding back unfinished characters. Without a
/// context, the pieces add up to `decode`'s text.
class StreamDecoder {
 public:
  /// `context` is the prompt's tail, so that a first word keeps its leading space.
  StreamDecoder(Tokenizer tokenizer, bool skip_special, std::span<const TokenId> context = {});

  std::string push(TokenId id);
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_;
  DecoderState state_;
};

}  // namespace graft
