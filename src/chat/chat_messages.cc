#include "chat/chat_messages.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "chat/chat_template.h"
#include "platform/error.h"

namespace graft {
namespace {

// The parser rounds a whole number beyond 64 bits to a float, and its digits are gone.
bool has_lost_digits(const Json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), has_lost_digits);
  return value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63;
}

}  // namespace

Json unwrap_json(Json value, std::string_view name) {
  if (!value.is_string()) return value;
  const std::string_view text = trim_space(value.get_ref<const std::string&>());
  if (text.empty()) return nullptr;
  return parse_json(text, fmt::format("the text in `{}`", name));
}

std::string spaced_json(const Json& value) {
  static const ChatTemplate kWriter("{{ value | tojson }}", "JSON");
  return kWriter.render({{"value", value}});
}

std::string text_of(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_null()) fail_input("`{}` must be text, not null", name);
  if (has_lost_digits(value)) {
    fail_input("the number in `{}` is too large to keep its digits; put it in quotes", name);
  }
  return value.is_structured() ? spaced_json(value) : dump_json(value);
}

std::string_view trim_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\r\f\v";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

Reasoned split_reasoning(std::string_view text) {
  text = trim_space(text);
  const bool opened = text.starts_with(kBeginReasoning);
  if (opened) text.remove_prefix(kBeginReasoning.size());
  const std::size_t end = text.rfind(kEndReasoning);
  if (end == std::string_view::npos) {
    return opened ? Reasoned{.reasoning = trim_space(text)} : Reasoned{.answer = text};
  }
  return {trim_space(text.substr(0, end)), trim_space(text.substr(end + kEndReasoning.size()))};
}

}  // namespace graft
