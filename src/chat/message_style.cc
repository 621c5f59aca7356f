#include "chat/message_style.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <unordered_map>
#include <utility>

#include "base/hash.h"
#include "base/strings.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::string_view kAsPart = "content";
constexpr std::array<std::string_view, 6> kReasoningPlaces = {
    "reasoning_content", "thinking", "reasoning", "thought", "tool_plan", kAsPart};
constexpr std::size_t kShortIdLength = 9;

bool prints(const std::optional<std::string>& text, std::string_view part) {
  return text && contains(*text, part);
}

std::size_t count_of(std::string_view text, std::string_view part) {
  return (text.size() - replace_all(text, part, "").size()) / part.size();
}

/// Nine letters or digits, which is all that Mistral's templates take.
std::string short_id(const std::string& id) {
  const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  if (id.size() == kShortIdLength && std::ranges::all_of(id, is_plain)) return id;
  return fmt::format("{:016x}", hash_text(id)).substr(0, kShortIdLength);
}

/// Makes `passage` a stretch of its own text.
void keep_only(Passage& passage, std::string_view kept) {
  const std::size_t begin = kept.empty() ? 0 : kept.data() - passage.text.data();
  const std::size_t end = begin + kept.size();
  for (TextRange& range : passage.untrained) {
    range = {std::clamp(range.begin, begin, end) - begin,
             std::clamp(range.end, begin, end) - begin};
  }
  passage.text = std::string(kept);
}

void move_tagged_reasoning(ChatMessage& turn) {
  const Reasoned parts = split_reasoning(turn.content.text);
  if (parts.reasoning.empty() && !contains(turn.content.text, kEndReasoning)) return;
  if (trim_space(turn.reasoning.text).empty()) {
    turn.reasoning = turn.content;
    keep_only(turn.reasoning, split_reasoning(turn.reasoning.text).reasoning);
  } else if (!parts.reasoning.empty() && parts.reasoning != trim_space(turn.reasoning.text)) {
    return;
  }
  keep_only(turn.content, parts.answer);
}

// A template that prints no ids shows by order alone which call a result answers.
void sort_results(std::vector<ChatMessage>& messages) {
  const auto is_result = [](const ChatMessage& message) {
    return message.speaker == Speaker::Tool;
  };
  for (auto turn = messages.begin(); turn != messages.end(); ++turn) {
    if (turn->calls.size() < 2) continue;
    std::unordered_map<std::string, std::size_t> places;
    for (const ChatCall& call : turn->calls) places.try_emplace(call.id, places.size());
    const auto end = std::find_if_not(turn + 1, messages.end(), is_result);
    const auto is_known = [&](const ChatMessage& result) {
      return places.contains(result.call_id);
    };
    if (!std::all_of(turn + 1, end, is_known)) continue;
    std::stable_sort(turn + 1, end, [&](const ChatMessage& left, const ChatMessage& right) {
      return places[left.call_id] < places[right.call_id];
    });
  }
}

Json text_part(const char* type, const std::string& text) { return {{"type", type}, {type, text}}; }

}  // namespace

ChatMessage said_by(Speaker speaker, std::string_view text) {
  return {
      .speaker = speaker, .content = {std::string(text)}, .trained = speaker == Speaker::Assistant};
}

Conversation trial_call() {
  ChatMessage turn = said_by(Speaker::Assistant, "");
  turn.calls.push_back({"call12345", "trial_call", {{"key", "value"}}});
  return {.messages = {said_by(Speaker::User, kTrialQuestion), std::move(turn)},
          .tools = parse_json(R"([{"type": "function", "function": {"name": "trial_tool",
              "description": "", "parameters": {"type": "object", "properties": {}}}}])",
                              "trial")};
}

std::string_view reasoning_of(const ChatMessage& turn) {
  const std::string_view own = trim_space(turn.reasoning.text);
  return own.empty() ? split_reasoning(turn.content.text).reasoning : own;
}

ChatMessage without_reasoning(ChatMessage turn) {
  turn.reasoning = {};
  move_tagged_reasoning(turn);
  turn.reasoning = {};
  return turn;
}

MessageStyle::MessageStyle(std::string_view source, Trial trial)
    : knows_developer_(contains(source, "developer")) {
  learn_content(trial);
  learn_calls(trial);
  learn_reasoning(trial);
}

std::optional<std::string> MessageStyle::try_out(Trial trial, Conversation conversation,
                                                 bool prompt) const {
  prepare(conversation);
  Json variables = {{"messages", write(conversation.messages)}, {"add_generation_prompt", prompt}};
  if (!conversation.tools.is_null()) variables["tools"] = std::move(conversation.tools);
  if (!conversation.variables.is_null()) variables.update(conversation.variables);
  return trial(variables);
}

void MessageStyle::learn_content(Trial trial) {
  const Conversation question = {{said_by(Speaker::User, kTrialQuestion)}};
  if (prints(try_out(trial, question, true), kTrialQuestion)) return;
  wants_parts_ = true;
  wants_parts_ = prints(try_out(trial, question, true), kTrialQuestion);
}

// Each concession is made only to a template that fails without it.
void MessageStyle::learn_calls(Trial trial) {
  Conversation usual = trial_call();
  const auto works = [&](const Conversation& conversation) {
    const std::optional<std::string> text = try_out(trial, conversation, false);
    return text && !contains(*text, "{'key': 'value'}");
  };
  if (!works(usual)) {
    wants_arguments_as_text_ = true;
    wants_arguments_as_text_ = works(usual);
  }
  ChatMessage result = said_by(Speaker::Tool, kTrialOther);
  result.name = "trial_call";
  result.call_id = "call12345";
  usual.messages.push_back(result);
  const std::optional<std::string> text = try_out(trial, usual, true);
  if (!text) return;
  const auto changed = [&](FunctionRef<void(Conversation&)> change) {
    Conversation conversation = usual;
    change(conversation);
    return try_out(trial, std::move(conversation), true);
  };
  const auto with_id = [&](const char* id) {
    return changed([&](Conversation& conversation) {
      conversation.messages[1].calls[0].id = conversation.messages[2].call_id = id;
    });
  };
  const auto prints_result = [&](const Json& value) {
    const auto printed = changed([&](Conversation& own) { own.messages[2].result = value; });
    return prints(printed, kTrialOther) && !prints(printed, "{'key'");
  };
  wants_descriptions_ =
      !changed([](Conversation& own) { own.tools[0]["function"].erase("description"); });
  wants_result_names_ = !changed([](Conversation& own) { own.messages[2].name.clear(); });
  wants_short_ids_ = !with_id("call_0123456789");
  prints_ids_ = contains(*text, "call12345");
  // Ids that are never printed still tell a template which call a result answers.
  wants_ids_ = !prints_ids_ || !with_id("");
  prints_object_results_ = prints_list_results_ = true;
  prints_object_results_ = prints_result({{"key", kTrialOther}});
  prints_list_results_ = prints_result(Json::array({{{"key", kTrialOther}}}));
}

void MessageStyle::learn_reasoning(Trial trial) {
  Conversation plain = {
      {said_by(Speaker::User, kTrialQuestion), said_by(Speaker::Assistant, kTrialAnswer)}};
  Conversation calling = trial_call();
  for (Conversation* conversation : {&plain, &calling}) {
    conversation->variables = {{"enable_thinking", true}, {"thinking", true}};
    ChatMessage& turn = conversation->messages.back();
    turn.reasoning.text = kTrialOther;
    for (const std::string_view place : kReasoningPlaces) {
      reasoning_field_ = place;
      const std::optional<std::string> own = try_out(trial, *conversation, false);
      if (!prints(own, kTrialOther) || prints(own, "'thinking'") || prints(own, "\"thinking\"")) {
        continue;
      }
      turn.reasoning = {};
      turn.content.text.insert(
          0, fmt::format("{}\n{}\n{}\n\n", kBeginReasoning, kTrialOther, kEndReasoning));
      const std::optional<std::string> tagged = try_out(trial, *conversation, false);
      moves_tagged_reasoning_ = !prints(tagged, kTrialOther) ||
                                count_of(*tagged, kEndReasoning) != count_of(*own, kEndReasoning);
      return;
    }
  }
  reasoning_field_ = {};
}

// A result without an id answers the next call of its name, or else simply the next.
void MessageStyle::link_results(Conversation& conversation) const {
  std::span<ChatCall> calls;
  std::size_t next = 0;
  std::size_t count = 0;
  for (ChatMessage& message : conversation.messages) {
    if (message.speaker != Speaker::Tool) {
      calls = message.calls;
      next = 0;
    }
    for (ChatCall& call : message.calls) {
      if (call.id.empty() && wants_ids_) call.id = fmt::format("call{:05}", count++);
      if (wants_short_ids_) call.id = short_id(call.id);
    }
    if (message.speaker != Speaker::Tool) continue;
    if (wants_short_ids_ && !message.call_id.empty()) message.call_id = short_id(message.call_id);
    if (calls.empty()) continue;
    const auto is_answered = [&](const ChatCall& call) {
      return message.call_id.empty() ? call.name == message.name : call.id == message.call_id;
    };
    // Real turns make a few calls, and a search of many for each result would be quadratic.
    constexpr std::size_t kMaxSearched = 256;
    const std::span near = calls.first(std::min(calls.size(), kMaxSearched));
    const ChatCall* answered = &calls[std::min(next++, calls.size() - 1)];
    if (const auto found = std::ranges::find_if(near, is_answered);
        !is_answered(*answered) && found != near.end()) {
      answered = &*found;
    }
    if (message.call_id.empty()) message.call_id = answered->id;
    if (message.name.empty() && wants_result_names_) message.name = answered->name;
  }
}

void MessageStyle::prepare(Conversation& conversation) const {
  link_results(conversation);
  if (!prints_ids_) sort_results(conversation.messages);
  for (ChatMessage& message : conversation.messages) {
    if (message.speaker == Speaker::Assistant && moves_tagged_reasoning_) {
      move_tagged_reasoning(message);
    }
  }
  for (Json& tool : conversation.tools) {
    if (wants_descriptions_ && tool.contains("function") &&
        tool["function"]["description"].is_null()) {
      tool["function"]["description"] = "";
    }
  }
}

Json MessageStyle::write(const ChatMessage& message) const {
  constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool"};
  const bool as_system = message.speaker == Speaker::Developer && !knows_developer_;
  Json written = Json::object();
  Json::object_t::Container& fields = written.get_ref<Json::object_t&>();
  fields.reserve(2 + message.extras.size());
  fields.emplace_back("role", kRoles.at(as_system ? 0 : static_cast<std::size_t>(message.speaker)));

  const bool reasons = !trim_space(message.reasoning.text).empty();
  const bool reasons_in_part = reasons && reasoning_field_ == kAsPart;
  if (message.result.is_object() ? prints_object_results_
                                 : message.result.is_array() && prints_list_results_) {
    fields.emplace_back("content", message.result);
  } else if (wants_parts_ || reasons_in_part) {
    Json& parts = fields.emplace_back("content", Json::array()).second;
    if (reasons_in_part) parts.push_back(text_part("thinking", message.reasoning.text));
    parts.push_back(text_part("text", message.content.text));
  } else {
    fields.emplace_back("content", message.content.text);
  }
  if (reasons && !reasons_in_part) {
    fields.emplace_back(reasoning_field_.empty() ? kReasoningPlaces.front() : reasoning_field_,
                        message.reasoning.text);
  }
  if (!message.name.empty()) fields.emplace_back("name", message.name);
  if (!message.call_id.empty()) fields.emplace_back("tool_call_id", message.call_id);
  if (!message.calls.empty()) {
    Json& calls = fields.emplace_back("tool_calls", Json::array()).second;
    for (const ChatCall& call : message.calls) {
      Json& entry = calls.emplace_back(Json::object());
      if (!call.id.empty()) entry["id"] = call.id;
      entry["type"] = "function";
      Json& function = entry["function"];
      function["name"] = call.name;
      function["arguments"] =
          wants_arguments_as_text_ ? Json(spaced_json(call.arguments)) : call.arguments;
    }
  }
  if (!message.extras.is_null()) {
    for (const auto& field : message.extras.get_ref<const Json::object_t&>()) {
      fields.push_back(field);
    }
  }
  return written;
}

Json MessageStyle::write(const std::vector<ChatMessage>& messages) const {
  Json written = Json::array();
  for (const ChatMessage& message : messages) written.push_back(write(message));
  return written;
}

}  // namespace graft
