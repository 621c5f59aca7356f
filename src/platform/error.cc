#include "platform/error.h"

#include <algorithm>

namespace graft {
namespace {

std::string as_flag(std::string_view name, std::string_view value) {
  return fmt::format("--{}{}{}", name, value.empty() ? "" : " ", value);
}

OptionSpelling current_spelling = as_flag;

}  // namespace

void set_option_spelling(OptionSpelling spelling) { current_spelling = spelling; }

std::string option(std::string_view name, std::string_view value) {
  return current_spelling(name, value);
}

std::string spell_options(std::string_view format) {
  std::string text;
  const auto take = [&](std::size_t end) {
    const std::string_view taken = format.substr(0, end);
    format.remove_prefix(taken.size());
    return taken;
  };
  while (text += take(format.find('@')), !format.empty()) {
    take(1);
    const std::string_view name = take(format.find_first_not_of("abcdefghijklmnopqrstuvwxyz-"));
    std::string_view value;
    if (format.starts_with('=')) {
      take(1);
      // A full stop ends the sentence, unless it is within a number or a replacement field.
      std::size_t end = std::min(format.find_first_of(" ,;)\n"), format.size());
      if (format.substr(0, end).ends_with('.') || format.substr(0, end).ends_with(':')) --end;
      value = take(end);
    }
    text += name.empty() ? "@" : option(name, value);
  }
  return text;
}

}  // namespace graft
