#include "export/go_text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include "base/utf8.h"

namespace graft {
namespace {

/// Go's rule: letters, marks, numbers, punctuation, symbols and the plain space.
bool prints(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO);
}

}  // namespace

std::string go_literal(std::string_view text) {
  std::string literal = "\"";
  for (std::size_t at = 0; at < text.size();) {
    if (utf8::valid_prefix(text.substr(at, 4)) == 0) {
      literal += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[at++]));
      continue;
    }
    const auto [code, size] = utf8::character_at(text, at);
    if (code == '\n') {
      literal += "\\n";
    } else if (code == '"' || code == '\\') {
      literal += {'\\', static_cast<char>(code)};
    } else if (prints(code)) {
      literal += text.substr(at, size);
    } else {
      literal += fmt::format("\\U{:08x}", static_cast<std::uint32_t>(code));
    }
    at += size;
  }
  return literal + '"';
}

std::optional<std::string> modelfile_value(std::string_view text) {
  if (!utf8::is_valid(text)) return std::nullopt;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    if (!prints(code) && code != '\n' && code != '\t') return std::nullopt;
    at += size;
  }
  if (text.find_first_of("\"\n") == std::string_view::npos) return fmt::format("\"{}\"", text);
  // A value ends with the first line that ends in its opening quotes.
  if (text.find(R"(""")") != std::string_view::npos) return std::nullopt;
  return fmt::format(R"("""{}""")", text);
}

}  // namespace graft
