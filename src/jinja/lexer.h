#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace graft::jinja {

struct Token {
  enum class Type {
    Text,
    PrintOpen,
    PrintClose,
    TagOpen,
    TagClose,
    Name,
    String,
    Integer,
    Float,
    Symbol,
    End
  };

  Type type = Type::End;
  int line = 0;
  /// A string's escapes are decoded.
  std::string_view text;
};

/// Splits a template as Jinja does with trim_blocks and lstrip_blocks. The last token is End. The
/// tokens' text is kept in `texts`. Throws InputError.
std::vector<Token> tokenize(std::string_view source, std::deque<std::string>& texts);

/// Throws InputError.
[[noreturn]] void fail_at(int line, std::string_view cause);

}  // namespace graft::jinja
