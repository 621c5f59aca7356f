#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/tokenizer.h"

namespace graft {

/// Tokenises the renderings of one conversation.
class ChatEncoder {
 public:
  /// Where a user or tool message spells a special token, puts a mark into the spelling. The marks
  /// pass through the template with the text, and tell this encoder what must stay text.
  ChatEncoder(const Tokenizer& tokenizer, Json& messages);

  /// The tokens of a rendering. What it shares with the one before is not tokenised again.
  std::vector<TokenId> encode(std::string_view text);

  /// The tokens with which a model would continue `prompt`, tokenised as `prompt_tokens`.
  std::vector<TokenId> encode_answer(const std::string& prompt,
                                     const std::vector<TokenId>& prompt_tokens,
                                     const std::string& answer);

 private:
  void mark_spellings(Json& value, const Json& messages);
  std::string marked(std::string_view text, const Json& messages);
  std::vector<TokenId> encode_marked(std::string_view text) const;
  std::vector<TokenId> encode_mid_text(const std::string& text) const;

  const Tokenizer& tokenizer_;
  /// Empty until one is needed.
  std::string mark_;
  /// The last text through its last special token, where that token begins, and the tokens before.
  std::string known_;
  std::size_t resume_ = 0;
  std::vector<TokenId> known_tokens_;
};

/// Whether `tokens` begins with `prefix`.
bool begins_with(std::span<const TokenId> tokens, std::span<const TokenId> prefix);

}  // namespace graft
