#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/answer/answer_habits.h"
#include "chat/answer_stream.h"
#include "chat/chat_template.h"
#include "chat/message_style.h"
#include "tokenizer/text_assets.h"

namespace graft {

struct ReasoningMarkup;

/// Things that the user should hear about a row. Each is a constant sentence.
using Caveats = std::vector<std::string_view>;

/// One chat template, with the habits that it showed on a few trial conversations.
class ChatDialect {
 public:
  /// `variables` are those that every rendering gets. Throws InputError.
  ChatDialect(std::string_view source, std::string name, const TextAssets& assets,
              const Json& variables);

  /// The token with which an assistant's turn ends: the template's own, or else the model's.
  std::optional<TokenId> end_of_turn() const { return end_of_turn_; }

  const std::optional<ChannelTokens>& channels() const { return channels_; }

  const AnswerHabits& habits() const { return habits_; }

  bool reads_date() const { return template_.reads_date(); }

  const std::string& name() const { return name_; }

  const MessageStyle& style() const { return style_; }

  /// What follows a user's text in a prompt, without outer white space.
  const std::string& prompt_ending() const { return prompt_ending_; }

  std::string render(Json& variables, bool generation_prompt) const;

  /// Adds the assistant's `turn` to the variables' messages, and gives the text with which it
  /// continues `prompt`: their rendering with the generation prompt. Throws InputError.
  std::string answer(Json& variables, std::string_view prompt, const ChatMessage& turn,
                     Caveats& caveats) const;

  /// Makes an answer's tokens end with the token that ends the turn. Gives what came after it.
  std::string end_turn(std::vector<TokenId>& answer, const ChatMessage& turn,
                       Caveats& caveats) const;

 private:
  std::optional<std::string> trial(Json variables, const std::vector<ChatMessage>& messages,
                                   bool prompt = false) const;
  std::optional<std::string> trial(Json variables, bool prompt) const;
  void learn_end_of_turn(const Json& variables, const TextAssets& assets);
  void learn_tool_use(Json variables, const TextAssets& assets);
  std::string detached_answer(Json variables, std::string_view prompt, const ChatMessage& turn,
                              Caveats& caveats) const;

  ChatTemplate template_;
  std::string name_;
  Tokenizer tokenizer_;
  std::optional<ChannelTokens> channels_;
  MessageStyle style_;
  /// Null unless the template knows <think> tags or a thought channel.
  const ReasoningMarkup* markup_ = nullptr;
  AnswerHabits habits_;
  std::string prompt_ending_;
  std::optional<TokenId> end_of_turn_;
  /// Where a turn ends by opening the next one: the end tokens that open a user's and a tool's.
  std::optional<TokenId> user_opener_;
  std::optional<TokenId> tool_opener_;
  bool omits_end_of_turn_ = false;
};

}  // namespace graft
