#include "chat/conversation/message_reader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "chat/answer/answer_habits.h"
#include "chat/chat_messages.h"
#include "chat/conversation/turn_masks.h"
#include "platform/error.h"

namespace graft {
namespace {

// JSON text inside JSON text escapes the parser's limit on depth.
constexpr int kMaxCallDepth = 6;

Meaning meaning_in(const NameTable& values, const Json& value) {
  if (!value.is_string()) return Meaning::Unknown;
  const NameTable::Entry entry = values.find(value.get_ref<const std::string&>());
  return entry.spelling.empty() ? Meaning::Unknown : entry.meaning;
}

Meaning type_of_part(const Json& part) {
  const auto type = part.find("type");
  return type == part.end() ? Meaning::Unknown : meaning_in(type_values(), *type);
}

/// Gemini and Bedrock tell a part's type by its one field.
Meaning type_by_field(const FieldSet& fields) {
  for (const Meaning meaning :
       {Meaning::Calls, Meaning::Result, Meaning::Reasoning, Meaning::Text, Meaning::Metadata}) {
    if (fields.find(meaning)) return meaning;
  }
  return Meaning::Unknown;
}

Speaker speaker_of(Meaning role, const Json& written) {
  switch (role) {
    case Meaning::System:
      return Speaker::System;
    case Meaning::Developer:
      return Speaker::Developer;
    case Meaning::Prompt:
      return Speaker::User;
    case Meaning::Answer:
    case Meaning::Calls:
      return Speaker::Assistant;
    case Meaning::Result:
      return Speaker::Tool;
    default:
      fail_input("its role `{:.40}` is not system, developer, user, assistant or tool",
                 text_of(written, "role"));
  }
}

std::string take_text(const NamedValue& field) {
  if (!field) return {};
  if (field.value->is_string()) return std::move(field.value->get_ref<std::string&>());
  return text_of(*field.value, field.name);
}

bool is_true(const NamedValue& field) { return field && *field.value == true; }

// A tool may return any JSON, so its list is content parts only if it looks like them.
bool is_structured_result(const Json& content) {
  if (!content.is_array()) return content.is_object();
  return std::none_of(content.begin(), content.end(), [](const Json& part) {
    const Meaning type = type_of_part(part);
    return type == Meaning::Text || type == Meaning::Media ||
           (part.size() == 1 &&
            (part.contains("text") || part.contains("json") || part.contains("image")));
  });
}

/// Reasoning as Gemma 4 writes it, which its own template would remove.
void split_off_thought(ChatMessage& message) {
  std::string& text = message.content.text;
  std::string_view rest = trim_space(text);
  if (!rest.starts_with(kBeginThought) || !message.content.untrained.empty()) return;
  const std::size_t end = rest.find(kEndThought);
  if (end == std::string_view::npos) return;
  std::string_view thought = rest.substr(kBeginThought.size(), end - kBeginThought.size());
  if (thought.starts_with("thought")) thought.remove_prefix(std::string_view("thought").size());
  message.reasoning.text += trim_space(thought);
  text = std::string(rest.substr(end + kEndThought.size()));
}

/// Whether it is reasoning that the next message answers.
bool only_reasons(const ChatMessage& message) {
  const Reasoned parts = split_reasoning(message.content.text);
  return message.calls.empty() && parts.answer.empty() &&
         !(parts.reasoning.empty() && message.reasoning.text.empty());
}

}  // namespace

/// One of the user's messages, which may hold tools' results beside what its speaker says.
struct MessageReader::Draft {
  ChatMessage message;
  std::vector<ChatMessage> results;
  /// It adds to an assistant's turn that has begun.
  bool continues = false;
};

std::optional<bool> MessageReader::take_mask(FieldSet& fields, Speaker speaker) {
  constexpr std::array kSpeakers = {"system", "developer", "user", "assistant", "tool"};
  std::optional<bool> trained;
  for (const Meaning meaning : {Meaning::Weight, Meaning::Masked}) {
    while (const NamedValue mask = fields.take(meaning)) {
      if (audit_.use != RowUse::Training) continue;
      const bool wanted = read_switch(mask, audit_) == (meaning == Meaning::Weight);
      trained = trained.value_or(true) && wanted;
      if (!wanted || speaker == Speaker::Assistant) continue;
      const char* role = kSpeakers.at(static_cast<std::size_t>(speaker));
      const std::string qualified = fmt::format("{}.{}", role, mask.name);
      if (audit_.ignores(qualified)) continue;
      fail_input(
          "its `{}` asks to train a {} message, but only the assistant's are trained. To keep it "
          "as context, add @ignore-fields={}",
          mask.name, role, shell_word(qualified));
    }
  }
  return trained;
}

void MessageReader::read_call(Draft& draft, FieldSet& fields, ChatCall call, int depth) {
  if (depth > kMaxCallDepth) fail_input("a tool call is wrapped more than {} times", kMaxCallDepth);
  fields.take(Meaning::Type);
  if (const NamedValue id = fields.take(Meaning::Id)) call.id = take_text(id);
  call.trained = take_mask(fields, Speaker::Assistant).value_or(call.trained);
  const NamedValue name = fields.take(Meaning::Name);
  NamedValue inner = fields.take(Meaning::Calls);
  if (!inner && !name) inner = fields.take(Meaning::Text);
  if (inner && inner.value->is_object()) {
    FieldSet inner_fields(*inner.value, part_names(), audit_);
    read_call(draft, inner_fields, std::move(call), depth + 1);
  } else if (inner) {
    read_calls(draft, inner, call.trained, depth + 1);
  } else {
    if (!name || !name.value->is_string()) fail_input("a tool call has no `name`");
    call.name = take_text(name);
    if (const NamedValue arguments = fields.take(Meaning::Arguments)) {
      call.arguments = unwrap_json(std::move(*arguments.value), arguments.name);
    }
    if (call.arguments.is_null()) call.arguments = Json::object();
    if (!call.arguments.is_object()) {
      fail_input("a tool call's `arguments` must be an object, not {}", call.arguments.type_name());
    }
    draft.message.calls.push_back(std::move(call));
  }
  fields.finish();
}

// As text, calls may follow reasoning and stand in tags.
void MessageReader::read_calls(Draft& draft, const NamedValue& calls, bool trained, int depth) {
  const auto read = [&](Json& value) {
    if (value.is_null()) return;
    for (Json& call : value.is_array() ? value.get_ref<Json::array_t&>() : std::span(&value, 1)) {
      if (!call.is_object()) fail_input("a tool call must be an object, not {}", call.type_name());
      FieldSet fields(call, part_names(), audit_);
      read_call(draft, fields, {.trained = trained}, depth);
    }
  };
  if (!calls.value->is_string()) return read(*calls.value);
  std::string_view text = trim_space(calls.value->get_ref<const std::string&>());
  const std::size_t reasoned = text.find(kEndReasoning);
  if (text.starts_with(kBeginReasoning) && reasoned != std::string_view::npos) {
    const std::string_view reasoning = text.substr(0, reasoned + kEndReasoning.size());
    append_text(draft.message.content, std::string(reasoning), trained);
    text = trim_space(text.substr(reasoning.size()));
  }
  while (!text.empty()) {
    const bool tagged = text.starts_with(kBeginCall);
    if (tagged) text.remove_prefix(kBeginCall.size());
    const std::string_view call = text.substr(0, tagged ? text.find(kEndCall) : text.size());
    Json value = unwrap_json(call, calls.name);
    read(value);
    text = trim_space(text.substr(std::min(text.size(), call.size() + kEndCall.size())));
  }
}

void MessageReader::set_result(ChatMessage& message, const NamedValue& content) {
  if (is_structured_result(*content.value)) {
    message.content.text = text_of(*content.value, content.name);
    message.result = std::move(*content.value);
    return;
  }
  Draft draft{.message = {.speaker = Speaker::Tool}};
  read_content(draft, content);
  if (!draft.results.empty()) fail_input("a tool's result holds another");
  message.content = std::move(draft.message.content);
}

void MessageReader::read_result(Draft& draft, FieldSet& fields) {
  const NamedValue inner = fields.take(Meaning::Result);
  if (inner && inner.value->is_object()) {
    FieldSet inner_fields(*inner.value, part_names(), audit_);
    read_result(draft, inner_fields);
  } else {
    ChatMessage result{.speaker = Speaker::Tool,
                       .name = take_text(fields.take(Meaning::Name)),
                       .call_id = take_text(fields.take(Meaning::Id))};
    if (const NamedValue content = inner ? inner : fields.take(Meaning::Text)) {
      set_result(result, content);
    }
    draft.results.push_back(std::move(result));
  }
  fields.finish();
}

void MessageReader::read_reasoning(Draft& draft, const NamedValue& reasoning, bool trained) {
  Json& value = *reasoning.value;
  if (!value.is_structured()) {
    return append_text(draft.message.reasoning, take_text(reasoning), trained);
  }
  for (Json& part : value.is_array() ? value.get_ref<Json::array_t&>() : std::span(&value, 1)) {
    if (!part.is_object()) {
      read_reasoning(draft, {reasoning.name, {}, &part}, trained);
      continue;
    }
    FieldSet fields(part, part_names(), audit_);
    const bool own = take_mask(fields, draft.message.speaker).value_or(trained);
    NamedValue text = fields.take(Meaning::Reasoning);
    if (!text) text = fields.take(Meaning::Text);
    if (!text) fail_input("a part of its `{}` has no `text`", reasoning.name);
    read_reasoning(draft, text, own);
    fields.take(Meaning::Type);
    fields.finish();
  }
}

void MessageReader::read_part(Draft& draft, Json& part) {
  ChatMessage& message = draft.message;
  if (!part.is_object()) {
    return append_text(message.content, text_of(part, "content"), message.trained);
  }
  FieldSet fields(part, part_names(), audit_);
  const NamedValue type = fields.take(Meaning::Type);
  Meaning meaning = type ? meaning_in(type_values(), *type.value) : type_by_field(fields);
  if (is_true(fields.take(Meaning::IsThought))) meaning = Meaning::Reasoning;
  const bool trained = take_mask(fields, message.speaker).value_or(message.trained);
  if (meaning == Meaning::Calls) return read_call(draft, fields, {.trained = trained});
  if (meaning == Meaning::Result) return read_result(draft, fields);
  if (meaning == Meaning::Text || meaning == Meaning::Reasoning) {
    NamedValue text = fields.take(meaning);
    if (!text) text = fields.take(Meaning::Text);
    if (!text) fail_input("a text part has no `text`");
    if (meaning == Meaning::Text) append_text(message.content, take_text(text), trained);
    if (meaning == Meaning::Reasoning) read_reasoning(draft, text, trained);
  } else if (type) {
    fail_input("its `content` has a part of type `{:.40}`; only text is supported",
               text_of(*type.value, type.name));
  } else if (meaning == Meaning::Unknown && !fields.left().empty()) {
    fields.refuse(Meaning::Media);
    fail_input("a part of its `content` has no `type`");
  }
  fields.finish();
}

void MessageReader::read_content(Draft& draft, const NamedValue& content) {
  Json& value = *content.value;
  if (value.is_array()) {
    for (Json& part : value) read_part(draft, part);
  } else if (type_of_part(value) != Meaning::Unknown) {
    read_part(draft, value);
  } else {
    append_text(draft.message.content, take_text(content), draft.message.trained);
  }
}

void MessageReader::read_message(FieldSet& fields, const NamedValue& role) {
  const Meaning meaning = role ? meaning_in(role_values(), *role.value) : Meaning::Prompt;
  Draft draft{.message = {.speaker = role ? speaker_of(meaning, *role.value) : Speaker::User},
              .continues = std::exchange(turn_is_open_, false) || meaning == Meaning::Calls};
  ChatMessage& message = draft.message;
  // Of several messages that call tools at once, the first has the mask.
  const bool follows_call =
      meaning == Meaning::Calls && !messages_.empty() && !messages_.back().calls.empty();
  message.trained = take_mask(fields, message.speaker)
                        .value_or(!follows_call || messages_.back().calls.back().trained);
  message.name = take_text(fields.take(Meaning::Name));
  message.call_id = take_text(fields.take(Meaning::Id));
  const NamedValue ends_turn = fields.take(Meaning::EndsTurn);
  turn_is_open_ = ends_turn && *ends_turn.value == false;

  const bool is_call = is_true(fields.take(Meaning::IsCall)) || meaning == Meaning::Calls;
  const NamedValue channel = fields.take(Meaning::Channel);
  const NamedValue reasoning = fields.take(Meaning::Reasoning);
  const NamedValue content = fields.take(Meaning::Text);
  const NamedValue calls = fields.take(Meaning::Calls);
  if (reasoning) read_reasoning(draft, reasoning, message.trained);
  if (!content) {
    if (!calls && !reasoning && !fields.find(Meaning::Native) && !fields.find(Meaning::Result)) {
      fields.refuse(Meaning::Preference);
      fail_input("it has no `content`");
    }
  } else if (is_call) {
    read_calls(draft, content, message.trained);
  } else if (channel && *channel.value == "analysis") {
    read_reasoning(draft, content, message.trained);
  } else if (message.speaker == Speaker::Tool && is_structured_result(*content.value)) {
    set_result(message, content);
  } else {
    read_content(draft, content);
  }
  if (calls) read_calls(draft, calls, message.trained);
  if (const NamedValue offsets = fields.take(Meaning::Offsets);
      offsets && audit_.use == RowUse::Training && !is_blank(*offsets.value)) {
    apply_offsets(offsets, audit_, message);
  }
  if (const NamedValue results = fields.take(Meaning::Result)) {
    for (Json& result : *results.value) {
      if (!result.is_object()) fail_input("each of `{}` must be an object", results.name);
      FieldSet result_fields(result, part_names(), audit_);
      read_result(draft, result_fields);
    }
  }
  fields.finish(&message.extras);
  add(std::move(draft));
}

void MessageReader::read_exchange(Json& exchange) {
  FieldSet fields(exchange, exchange_names(), audit_);
  const NamedValue system = fields.take(Meaning::System);
  const NamedValue question = fields.take(Meaning::Prompt);
  const NamedValue answer = fields.take(Meaning::Answer);
  if (!question) fail_input("it has no `role`");
  for (const NamedValue& side : {system, question, answer}) {
    if (side && side.value->is_structured()) fail_input("its `{}` must be text", side.name);
  }
  if (system && !is_blank(*system.value)) add_field(Speaker::System, system);
  add_field(Speaker::User, question);
  if (answer) add_field(Speaker::Assistant, answer);
  fields.finish();
}

void MessageReader::read_item(Json& item) {
  if (item.is_array() && item.size() == 2 && item[0].is_string() && item[1].is_string()) {
    add_field(Speaker::User, {"question", {}, &item[0]});
    return add_field(Speaker::Assistant, {"answer", {}, &item[1]});
  }
  if (!item.is_object()) fail_input("it must be an object, not {}", item.type_name());
  FieldSet fields(item, message_names(), audit_);
  const NamedValue role = fields.take(Meaning::Role);
  // Gemini's user need not say so.
  if (role || item.contains("parts")) return read_message(fields, role);
  // The Responses API lists calls and results among the messages.
  const Meaning type = type_of_part(item);
  if (type != Meaning::Calls && type != Meaning::Result) return read_exchange(item);
  const bool calls = type == Meaning::Calls;
  Draft draft{.message = {.speaker = calls ? Speaker::Assistant : Speaker::Tool},
              .continues = calls};
  read_part(draft, item);
  add(std::move(draft));
}

void MessageReader::add(Draft draft) {
  ChatMessage& message = draft.message;
  message.number = number_;
  const auto add_results = [&] {
    for (ChatMessage& result : draft.results) {
      result.number = number_;
      messages_.push_back(std::move(result));
    }
  };
  if (message.speaker != Speaker::Assistant) {
    if (!message.calls.empty() || !trim_space(message.reasoning.text).empty()) {
      fail_input("it has reasoning or tool calls, but is not the assistant's");
    }
    add_results();
    if (draft.results.empty() || !message.content.text.empty()) {
      messages_.push_back(std::move(message));
    }
  } else {
    split_off_thought(message);
    if (!messages_.empty() && messages_.back().speaker == Speaker::Assistant &&
        (draft.continues || only_reasons(messages_.back()))) {
      extend_turn(messages_.back(), std::move(message));
    } else {
      messages_.push_back(std::move(message));
    }
    add_results();
  }
  if (messages_.size() > kMaxMessages) {
    fail_input("the conversation has more messages than the limit of {}", kMaxMessages);
  }
}

void MessageReader::add_list(const NamedValue& list, Turns turns) {
  const std::size_t first = messages_.size();
  Json items = unwrap_json(std::move(*list.value), list.name);
  if (items.is_null()) return;
  if (!items.is_array()) {
    fail_input("`{}` must be a list of messages, not {}", list.name, items.type_name());
  }
  if (items.size() > kMaxMessages) {
    fail_input("the conversation has {} messages; the limit is {}", items.size(), kMaxMessages);
  }
  for (Json& item : items) {
    ++number_;
    try {
      read_item(item);
    } catch (const InputError& error) {
      fail_input("message {}: {}", number_, error.what());
    }
  }
  number_ = 0;
  for (std::size_t i = first; turns == Turns::Context && i < messages_.size(); ++i) {
    mask_whole_turn(messages_[i]);
  }
}

void MessageReader::add_field(Speaker speaker, const NamedValue& field, Turns turns) {
  Json& value = *field.value;
  Draft draft{.message = {.speaker = speaker}};
  // Gemini's system message has parts, and a role that it disregards.
  if (speaker == Speaker::System && value.contains("parts")) {
    read_content(draft, {field.name, {}, &value["parts"]});
  } else if (holds_messages(value)) {
    if (value.is_object()) value = Json::array({std::move(value)});
    return add_list(field, turns);
  } else if (value.is_array() && (speaker == Speaker::System || holds_parts(value))) {
    read_content(draft, field);
  } else {
    draft.message.content.text = take_text(field);
  }
  add(std::move(draft));
}

void MessageReader::add_reasoning(const NamedValue& field) {
  if (messages_.back().speaker != Speaker::Assistant) fail_input("`{}` has no answer", field.name);
  Draft draft{.message = std::move(messages_.back())};
  read_reasoning(draft, field, true);
  messages_.back() = std::move(draft.message);
}

void MessageReader::add_answer(const NamedValue& field) {
  const auto speaks = [](Speaker speaker) {
    return [speaker](const ChatMessage& message) { return message.speaker == speaker; };
  };
  while (!messages_.empty() && messages_.back().speaker == Speaker::Assistant) messages_.pop_back();
  const auto asked = std::ssize(messages_);
  add_field(Speaker::Assistant, field);
  const auto given = messages_.begin() + asked;
  const auto question =
      std::find_if(std::reverse_iterator(given), messages_.rend(), speaks(Speaker::User));
  if (question == messages_.rend() || given == messages_.end() ||
      given->speaker == Speaker::Assistant) {
    return;
  }
  // Its place among the user's turns tells the question from a later one in the same words.
  const auto turns_asked = std::count_if(messages_.begin(), given, speaks(Speaker::User));
  std::ptrdiff_t turn = 0;
  const auto repeated = std::find_if(given, messages_.end(), [&](const ChatMessage& message) {
    return message.speaker == Speaker::User && ++turn >= turns_asked &&
           message.content.text == question->content.text;
  });
  if (repeated == messages_.end()) return;
  std::for_each(given, repeated, mask_whole_turn);
  const bool keeps_system =
      messages_.front().speaker == Speaker::System && given->speaker != Speaker::System;
  messages_.erase(messages_.begin() + (keeps_system ? 1 : 0), given);
}

bool MessageReader::add_system(const NamedValue& field) {
  if (std::ranges::count(messages_, Speaker::System, &ChatMessage::speaker) > 0) return false;
  const auto others = std::ssize(messages_);
  add_field(Speaker::System, field);
  std::rotate(messages_.begin(), messages_.begin() + others, messages_.end());
  return true;
}

std::vector<ChatMessage> MessageReader::finish() && {
  if (messages_.empty()) fail_input("the conversation has no messages");
  for (ChatMessage& message : messages_) settle_masks(message);
  return std::move(messages_);
}

bool holds_messages(const Json& value) {
  const Json& first = value.is_array() && !value.empty() ? value.front() : value;
  if (!first.is_object()) return false;
  bool has_role = false;
  bool says_something = false;
  for (const auto& [name, field] : first.get_ref<const Json::object_t&>()) {
    const NameTable::Entry entry = message_names().find(name);
    // A misspelt role should be an error, but an answer may well be an object with these keys.
    const bool is_known = meaning_in(role_values(), field) != Meaning::Unknown;
    has_role |= entry.spelling == "role"
                    ? is_known || (value.is_array() && first.contains("content"))
                    : entry.spelling == "from" && is_known;
    says_something |= entry.meaning == Meaning::Text || entry.meaning == Meaning::Calls;
  }
  return has_role && says_something;
}

bool holds_parts(const Json& value) {
  if (!value.is_array() || value.empty()) return false;
  const Meaning type = type_of_part(value.front());
  return type == Meaning::Text ? value.front().contains("text") : type != Meaning::Unknown;
}

Conversation read_request_conversation(Json request) {
  FieldAudit audit;
  MessageReader reader(audit);
  reader.add_list({"messages", {}, &request["messages"]});
  return {.messages = std::move(reader).finish(),
          .tools = read_tools({"tools", {}, &request["tools"]}),
          .variables = std::move(request["chat_template_kwargs"])};
}

}  // namespace graft
