#pragma once

#include <optional>
#include <vector>

#include "chat/conversation/conversation.h"
#include "chat/conversation/field_set.h"

namespace graft {

/// Whether the assistant's turns in a list are trained, unless their masks say otherwise.
enum class Turns : std::uint8_t { Trained, Context };

/// Reads messages in any trainer's or API's form. It takes the values that it is given apart, and
/// throws InputError for what it cannot honour.
class MessageReader {
 public:
  explicit MessageReader(FieldAudit& audit) : audit_(audit) {}

  /// A list of messages or of [question, answer] pairs, which may be JSON text.
  void add_list(const NamedValue& list, Turns turns = Turns::Trained);

  /// A field of a row: text, content parts, JSON to be written as text, or messages.
  void add_field(Speaker speaker, const NamedValue& field, Turns turns = Turns::Trained);

  /// As `add_field`, in place of any answer so far. Messages that repeat the question are the
  /// whole conversation.
  void add_answer(const NamedValue& field);

  /// Puts it first, unless there is a system message.
  bool add_system(const NamedValue& field);

  /// Gives the last message, an assistant's, this reasoning.
  void add_reasoning(const NamedValue& field);

  std::vector<ChatMessage>& messages() { return messages_; }
  std::vector<ChatMessage> finish() &&;

 private:
  struct Draft;

  void read_item(Json& item);
  void read_message(FieldSet& fields, const NamedValue& role);
  void read_exchange(Json& exchange);
  void read_content(Draft& draft, const NamedValue& content);
  void read_part(Draft& draft, Json& part);
  void read_reasoning(Draft& draft, const NamedValue& reasoning, bool trained);
  void read_calls(Draft& draft, const NamedValue& calls, bool trained, int depth = 0);
  void read_call(Draft& draft, FieldSet& fields, ChatCall call, int depth = 0);
  void read_result(Draft& draft, FieldSet& fields);
  void set_result(ChatMessage& message, const NamedValue& content);
  std::optional<bool> take_mask(FieldSet& fields, Speaker speaker);
  void add(Draft draft);

  FieldAudit& audit_;
  std::vector<ChatMessage> messages_;
  std::size_t number_ = 0;
  /// The last message said that its turn goes on.
  bool turn_is_open_ = false;
};

/// Whether `value` is a message or a list of them, and not data that merely has a `role`.
bool holds_messages(const Json& value);

/// Whether it is a list of content parts with types.
bool holds_parts(const Json& value);

/// Tool schemas in OpenAI's form, from any other. Null if there are none.
Json read_tools(const NamedValue& tools);

/// A request's `messages`, `tools` and `chat_template_kwargs`.
Conversation read_request_conversation(Json request);

}  // namespace graft
