#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation/conversation.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// Tokenises the renderings of one conversation.
class ChatEncoder {
 public:
  /// Where a user or tool message spells a special token, or an assistant's one of `stop_tokens`,
  /// puts a mark into the spelling. The marks pass through the template with the text, and tell
  /// this encoder what must stay text.
  ChatEncoder(const Tokenizer& tokenizer, std::span<const TokenId> stop_tokens,
              std::vector<ChatMessage>& messages);

  std::string unmarked(std::string_view text) const;

  /// The tokens of a rendering. What it shares with the one before is not tokenised again.
  std::vector<TokenId> encode(std::string_view text);

  /// The tokens with which a model would continue `prompt`, tokenised as `prompt_tokens`.
  std::vector<TokenId> encode_answer(const std::string& prompt,
                                     const std::vector<TokenId>& prompt_tokens,
                                     const std::string& answer);

 private:
  using Messages = std::vector<ChatMessage>;

  /// `only` are the tokens to look for, or none for all that are special.
  void mark_spellings(Json& value, std::span<const TokenId> only, const Messages& messages);
  void mark_spellings(std::string& text, std::span<const TokenId> only, const Messages& messages);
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
