#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "chat/answer/answer_habits.h"
#include "chat/answer_stream.h"
#include "chat/prompt_frame.h"
#include "graft/reporter.h"
#include "platform/file.h"
#include "tokenizer/text_assets.h"

namespace graft {

struct ChatMessage;
struct Conversation;

/// Which prompts get no chat template: those that have been through one already, those of rows
/// that are a prompt and a completion, or all, conversations included.
enum class RawPrompts { None, Templated, Pairs, All };

/// How a model was prompted in training.
struct SavedPrompt {
  std::optional<std::string> system;
  bool as_developer = false;
  /// A JSON object of template variables, or empty.
  std::string variables;
  RawPrompts raw = RawPrompts::None;
  PromptFrame frame;

  bool is_empty() const {
    return !system && variables.empty() && raw == RawPrompts::None && frame.is_empty();
  }
  std::optional<ChatMessage> system_message() const;
};

struct ChatSettings {
  /// Wins over the adapter's template, which wins over the model's.
  Path template_file;
  TemplateSet adapter_templates;
  /// A JSON object of template variables, or empty.
  std::string template_kwargs;
  /// Added to conversations that have no system message.
  std::optional<std::string> system;
  /// The time at which templates that print the date are rendered. Without it, the present.
  std::optional<std::int64_t> unix_time;
  /// The kinds of part that the template may leave out, as --allow-dropped names them.
  std::vector<std::string> allow_dropped;
  /// It applies where the fields above, and the conversation itself, are silent.
  SavedPrompt saved;
};

/// Tokens with their labels, unshifted: a trained token's label is itself, another's kNoLabel.
struct LabelledSequence {
  std::vector<TokenId> tokens;
  std::vector<TokenId> labels;
};

/// One trained turn, for comparison with what a model says in its place.
struct TrainedTurn {
  /// The turn answers the first `prompt_length` tokens of that sequence.
  std::size_t sequence = 0;
  std::int64_t prompt_length = 0;
  /// As `final_answer` gives it, with any calls as the template writes them.
  std::string answer;
  /// A JSON list of each call's `name` and `arguments`, or empty.
  std::string calls;
  CallSyntax syntax = CallSyntax::Unknown;
};

/// A conversation as it is trained or asked.
struct EncodedConversation {
  /// Turns share a sequence where one's tokens begin the next's.
  std::vector<LabelledSequence> sequences;
  /// The trained tokens of the turns that did not fit.
  std::int64_t lost_targets = 0;
  /// Those that fitted.
  std::vector<TrainedTurn> turns;
  /// Of a question.
  std::vector<TokenId> prompt;
  /// What the user should hear about this conversation, as constant sentences that may repeat.
  std::vector<std::string_view> caveats;
  /// ChatSettings has a system message, but the conversation has its own.
  bool declined_system = false;
};

/// Turns conversations into tokens, in the same way for training and for generation. What the
/// template would leave out is an InputError. Immutable, safe to use from many threads, and cheap
/// to copy.
class ChatFormat {
 public:
  ChatFormat(TextAssets assets, const ChatSettings& settings, Reporter& reporter);

  const TextAssets& assets() const;

  /// The templates in use.
  const TemplateSet& templates() const;

  /// The model's end tokens, and the one with which the template ends an assistant's turn.
  std::span<const TokenId> stop_tokens() const;

  /// Set if the model answers in channels.
  std::optional<ChannelTokens> channels() const;

  /// Of the template that a conversation with or without tools gets.
  const AnswerHabits& habits(bool has_tools) const;

  /// A request's `messages` and `tools`, followed by the generation prompt. It may add
  /// `chat_template_kwargs` of its own.
  std::vector<TokenId> encode_prompt(const Json& request) const;

  /// Text without a template, with the begin token that the tokenizer adds.
  std::vector<TokenId> encode_raw_prompt(std::string_view text) const;

  /// The assistant's turns that fit in `max_length`, each after the tokens that `encode_prompt`
  /// gives for the messages before it.
  EncodedConversation encode_turns(Conversation conversation, std::int64_t max_length) const;

  /// Only a prompt, which leaves out a last message that is the assistant's.
  EncodedConversation encode_question(Conversation conversation) const;

  /// Puts the saved frame around each of the user's messages that lacks it, and gives that frame.
  /// `encode_prompt` does so itself.
  const PromptFrame& add_frame(Conversation& conversation) const;

  /// Whether `conversation` is one prompt, perhaps with its answer, that gets no template.
  /// `is_pair` says that a row gave them as two fields.
  bool takes_raw(const Conversation& conversation, bool is_pair) const;
  bool is_raw() const;

  /// A message as the default template gets it.
  Json written(const ChatMessage& message) const;

  /// Whether `prompt` has been through a chat template already.
  bool looks_templated(std::string_view prompt) const;

  /// `text` before any stop tokens with which it ends, and the white space after those.
  std::string_view without_end(std::string_view text) const;

  /// Whether a template mentions a message's field of this name.
  bool reads(std::string_view field) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

/// The template of RawPrompts::All: the messages' texts, and an end token after each answer.
std::string raw_template(const TextAssets& assets);

/// An answer as it is compared: without reasoning or outer white space.
std::string_view final_answer(std::string_view text);

}  // namespace graft
