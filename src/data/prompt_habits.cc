#include "data/prompt_habits.h"

#include "chat/chat_messages.h"
#include "chat/conversation/conversation.h"
#include "chat/usage/usage_record.h"

namespace graft {
namespace {

std::string common_variables(const std::string& left, const std::string& right) {
  if (left == right || left.empty()) return left;
  if (right.empty()) return right;
  const Json others = parse_json(right, "a row's variables");
  const Json own = parse_json(left, "a row's variables");
  Json common = Json::object();
  for (const auto& item : own.items()) {
    const auto other = others.find(item.key());
    if (other != others.end() && *other == item.value()) common[item.key()] = item.value();
  }
  return common.empty() ? "" : dump_json(common);
}

}  // namespace

PromptHabits PromptHabits::of(const Conversation& conversation) {
  PromptHabits habits = {.conversations = 1};
  const ChatMessage& first = conversation.messages.front();
  if (first.speaker == Speaker::System || first.speaker == Speaker::Developer) {
    habits.shared = {first.content.text, first.speaker == Speaker::Developer};
  }
  const Json variables = unwrap_json(conversation.variables, "chat_template_kwargs");
  if (variables.is_object() && !variables.empty()) habits.shared.variables = dump_json(variables);
  return habits;
}

void PromptHabits::add(const PromptHabits& rows) {
  if (rows.prompts() == 0) return;
  if (prompts() == 0) shared.frame = rows.shared.frame;
  if (shared.frame != rows.shared.frame) shared.frame = {};
  raw_pairs += rows.raw_pairs;
  templated_pairs += rows.templated_pairs;
  if (rows.conversations == 0) return;
  if (conversations == 0) {
    shared.system = rows.shared.system;
    shared.as_developer = rows.shared.as_developer;
    shared.variables = rows.shared.variables;
  }
  conversations += rows.conversations;
  // A stray space after it makes no other message.
  if (shared.system &&
      (!rows.shared.system || trim_space(*shared.system) != trim_space(*rows.shared.system))) {
    shared.system.reset();
  }
  shared.variables = common_variables(shared.variables, rows.shared.variables);
}

void PromptHabits::apply_to(SavedPrompt& prompt) const {
  if (shared.system) {
    prompt.system = shared.system;
    prompt.as_developer = shared.as_developer;
  }
  prompt.variables = merge_variables(prompt.variables, shared.variables);
  if (prompt.raw != RawPrompts::All && raw_pairs + templated_pairs > 0) {
    // A frame that holds the markup can turn any message into such a prompt.
    const bool is_framed = conversations == 0 && !shared.frame.is_empty();
    // A few plain prompts may look like a template's end, and a few templated ones may not.
    if (templated_pairs > raw_pairs && !is_framed) {
      prompt.raw = raw_pairs == 0 ? RawPrompts::Templated : RawPrompts::Pairs;
    } else if (conversations > 0) {
      prompt.raw = RawPrompts::Pairs;
    } else {
      prompt = {.raw = RawPrompts::All};
    }
  }
  // In the other modes a request gets the chat template, which these raw prompts did not.
  const bool is_uniform = prompt.raw == RawPrompts::None || prompt.raw == RawPrompts::All;
  if (prompts() > 0) prompt.frame = is_uniform ? shared.frame : PromptFrame();
}

}  // namespace graft
