#pragma once

#include <bitset>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "chat/chat_dialect.h"
#include "chat/chat_encoder.h"
#include "chat/chat_format.h"
#include "chat/conversation/field_set.h"
#include "chat/printed_parts.h"

namespace graft {

using PartKinds = std::bitset<kPartKinds>;

struct WalkSetting {
  const ChatDialect& dialect;
  const Tokenizer& tokenizer;
  std::span<const TokenId> stop_tokens;
  PartKinds may_drop;
  /// The template's, with no messages or tools yet.
  Json variables;
};

/// Renders one conversation turn by turn, and checks that each part is printed when it first comes.
class TurnWalk {
 public:
  TurnWalk(WalkSetting setting, Conversation conversation, RowUse use, Caveats& caveats);

  const std::vector<ChatMessage>& messages() const { return conversation_.messages; }

  /// The tokens that ask for the message at `index`. The index may not go back.
  std::vector<TokenId> prompt(std::size_t index);

  /// The message for which `prompt` has just given `prompt_tokens`. No tokens if the template
  /// prints nothing of it, and may.
  LabelledSequence answer(const std::vector<TokenId>& prompt_tokens);

  /// How many messages a rendering has after those that open the conversation.
  std::size_t window_size() const;

  /// Leaves out of later renderings all between the opening and the turn just answered. Gives the
  /// tokens through that turn, as they are then.
  std::vector<TokenId> shorten_window();

  /// The tokens that ask for the message at `index` without a window. The walk must then restart.
  std::vector<TokenId> whole_prompt(std::size_t index);

  /// Goes back to the start, with the whole conversation.
  void restart();

  /// An answer as it is compared. Tool calls have no text but what the template makes of them.
  TrainedTurn comparable(std::size_t index, std::span<const TokenId> tokens) const;

 private:
  struct Written {
    std::string text;
    std::vector<TokenId> tokens;
    std::vector<ChatPart> lost;
  };

  void pass(std::size_t count);
  /// The variables with stand-ins for the window's messages before `end`.
  Json stand_in_variables(std::size_t end) const;
  std::string stand_in_prompt(std::size_t end) const;
  void check_context(std::size_t from);
  bool is_printed_at_first(const ChatPart& part) const;
  Written write_answer(const std::vector<TokenId>& prompt_tokens);
  std::string way_to_reason() const;
  void lose(const ChatPart& part) const;

  WalkSetting setting_;
  Conversation conversation_;
  RowUse use_;
  Caveats& caveats_;
  ChatEncoder encoder_;
  /// The window is the messages before `opening_`, and those from `resumed_` up to `passed_`.
  std::size_t opening_ = 0;
  std::size_t resumed_ = 0;
  std::size_t passed_ = 0;
  std::size_t checked_ = 0;
  std::string prompt_text_;
};

}  // namespace graft
