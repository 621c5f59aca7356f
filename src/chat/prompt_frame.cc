#include "chat/prompt_frame.h"

#include "chat/chat_messages.h"
#include "chat/conversation/conversation.h"

namespace graft {

std::string_view PromptFrame::opening() const { return trim_space(prefix); }

std::string_view PromptFrame::closing() const { return trim_space(suffix); }

bool PromptFrame::surrounds(std::string_view message) const {
  message = trim_space(message);
  return !(opening().empty() && closing().empty()) && message.starts_with(opening()) &&
         message.ends_with(closing());
}

void PromptFrame::put_around(std::span<ChatMessage> messages) const {
  if (is_empty()) return;
  for (ChatMessage& message : messages) {
    std::string& text = message.content.text;
    if (message.speaker == Speaker::User && !surrounds(text)) text.insert(0, prefix).append(suffix);
  }
}

}  // namespace graft
