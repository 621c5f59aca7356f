#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "chat/conversation/conversation.h"

namespace graft {

/// Stand-ins for content in trial renderings. They are found again, and no filter changes them.
inline constexpr std::string_view kTrialQuestion = "71902846135";
inline constexpr std::string_view kTrialAnswer = "82013957246";
inline constexpr std::string_view kTrialOther = "93124068357";

/// How one template wants messages spelled. Templates disagree, and say so only by what they print.
class MessageStyle {
 public:
  /// Renders with these variables over the usual ones. Gives nothing if the template refuses.
  using Trial = FunctionRef<std::optional<std::string>(const Json& variables)>;

  MessageStyle() = default;
  MessageStyle(std::string_view source, Trial trial);

  /// Fills in what the template insists on, and moves reasoning to where it looks for it.
  void prepare(Conversation& conversation) const;

  Json write(const ChatMessage& message) const;
  Json write(const std::vector<ChatMessage>& messages) const;

 private:
  std::optional<std::string> try_out(Trial trial, Conversation conversation, bool prompt) const;
  void learn_content(Trial trial);
  void learn_reasoning(Trial trial);
  void learn_calls(Trial trial);
  void link_results(Conversation& conversation) const;

  /// A field of the message, kAsPart, or empty if the template prints reasoning from neither.
  std::string_view reasoning_field_;
  /// <think> tags in the content would be printed as text beside the template's own.
  bool moves_tagged_reasoning_ = false;
  bool knows_developer_ = false;
  bool wants_parts_ = false;
  bool wants_descriptions_ = false;
  bool wants_arguments_as_text_ = false;
  bool wants_ids_ = false;
  bool wants_short_ids_ = false;
  bool wants_result_names_ = false;
  bool prints_ids_ = false;
  bool prints_object_results_ = false;
  bool prints_list_results_ = false;
};

ChatMessage said_by(Speaker speaker, std::string_view text);

/// A question and a call of `trial_call`, with its schema.
Conversation trial_call();

/// The turn's reasoning from its field, or else from its tags.
std::string_view reasoning_of(const ChatMessage& turn);
ChatMessage without_reasoning(ChatMessage turn);

}  // namespace graft
