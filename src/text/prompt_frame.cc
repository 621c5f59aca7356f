#include "text/prompt_frame.h"

#include "text/chat_messages.h"

namespace graft {

std::string_view PromptFrame::opening() const { return trim_space(prefix); }

std::string_view PromptFrame::closing() const { return trim_space(suffix); }

bool PromptFrame::surrounds(std::string_view message) const {
  message = trim_space(message);
  return !(opening().empty() && closing().empty()) && message.starts_with(opening()) &&
         message.ends_with(closing());
}

}  // namespace graft
