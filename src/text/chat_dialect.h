#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/answer/answer_habits.h"
#include "text/answer_stream.h"
#include "text/chat_template.h"
#include "text/text_assets.h"

namespace graft {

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

  /// Rewrites plain messages as this template wants them. Refuses what it would lose unnoticed.
  void adapt(Json& messages, bool has_tools, Caveats& caveats) const;

  std::string render(Json& variables, bool generation_prompt) const;

  /// The text with which the last of the variables' messages, an assistant's, continues `prompt`:
  /// the rendering of the earlier messages with the generation prompt.
  std::string answer(Json& variables, std::string_view prompt, Caveats& caveats) const;

  /// Makes an answer's tokens end with the token that ends the turn.
  void end_turn(std::vector<TokenId>& answer, bool calls_tools, Caveats& caveats) const;

 private:
  std::optional<std::string> trial(Json variables, const Json& messages, bool prompt = false) const;
  void learn_end_of_turn(const Json& variables, const TextAssets& assets);
  void learn_omissions(const Json& variables, const TextAssets& assets);
  void learn_call_habits(const Json& variables, Json messages, std::string_view offer);
  std::string detached_answer(const Json& variables, std::string_view prompt,
                              Caveats& caveats) const;

  ChatTemplate template_;
  std::string name_;
  Tokenizer tokenizer_;
  std::optional<ChannelTokens> channels_;
  AnswerHabits habits_;
  std::optional<TokenId> end_of_turn_;
  /// Where a turn ends by opening the next one: the end tokens that open a user's and a tool's.
  std::optional<TokenId> user_opener_;
  std::optional<TokenId> tool_opener_;
  bool knows_developer_role_ = false;
  bool has_thought_channel_ = false;
  bool wants_arguments_as_text_ = false;
  bool omits_end_of_turn_ = false;
  bool omits_system_ = false;
  bool omits_tools_ = false;
  bool omits_tool_calls_ = false;
  bool omits_tool_results_ = false;
};

}  // namespace graft
