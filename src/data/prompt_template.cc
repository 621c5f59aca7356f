#include "data/prompt_template.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/utf8.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {

PromptTemplate::PromptTemplate(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, char>, 5> kEscapes = {
      {{"{{", '{'}, {"}}", '}'}, {"\\n", '\n'}, {"\\t", '\t'}, {"\\\\", '\\'}}};
  if (!utf8::is_valid(text)) fail_input("@prompt-template is not valid UTF-8");
  while (!text.empty()) {
    const auto* escape = std::ranges::find_if(
        kEscapes, [&](const auto& known) { return text.starts_with(known.first); });
    std::size_t size = 1;
    if (escape != kEscapes.end()) {
      texts_.back() += escape->second;
      size = escape->first.size();
    } else if (text.front() == '{' || text.front() == '}') {
      const std::size_t end = text.find_first_of("{}", 1);
      if (text.front() == '}' || end == std::string_view::npos || text[end] == '{' ||
          trim_space(text.substr(1, end - 1)).empty()) {
        fail_input(
            "@prompt-template has a brace that names no field; write a field as {{name}}, and a "
            "brace of the text twice");
      }
      fields_.emplace_back(trim_space(text.substr(1, end - 1)));
      texts_.emplace_back();
      size = end + 1;
    } else {
      texts_.back() += text.front();
    }
    text.remove_prefix(size);
  }
  if (fields_.empty()) {
    fail_input("@prompt-template names no field, so every row would have the same prompt");
  }
}

PromptFrame PromptTemplate::frame() const {
  return fields_.size() == 1 ? PromptFrame{texts_.front(), texts_.back()} : PromptFrame();
}

std::string PromptTemplate::fill(FunctionRef<std::string(const std::string&)> text_of_field) const {
  std::string prompt = texts_.front();
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    prompt.append(text_of_field(fields_[i])).append(texts_[i + 1]);
  }
  return prompt;
}

}  // namespace graft
