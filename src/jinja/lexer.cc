#include "jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <utility>

#include "base/utf8.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

using Type = Token::Type;
constexpr std::size_t kNone = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

// Every line ending becomes \n, and the last one is dropped.
std::string with_plain_newlines(std::string_view source) {
  std::string text;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (source.substr(at, 2) != "\r\n") text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, std::deque<std::string>& texts)
      : source_(texts.emplace_back(with_plain_newlines(source))), texts_(texts) {}

  std::vector<Token> run() {
    for (std::size_t tag = find_tag(); tag != kNone; tag = find_tag()) {
      const char opener = source_[tag + 1];
      text_before(tag);
      if (opener == '#') {
        comment();
      } else if (opener == '{') {
        inside_tag(Type::PrintOpen, Type::PrintClose, "}}");
      } else if (const auto end = end_of_lone_word(at_, "raw")) {
        raw(*end);
      } else {
        inside_tag(Type::TagOpen, Type::TagClose, "%}");
      }
    }
    if (at_ < source_.size()) emit(Type::Text, rest());
    emit(Type::End, "");
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return source_.substr(at_); }
  char char_at(std::size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  std::size_t after_sign(std::size_t at) const {
    return char_at(at) == '-' || char_at(at) == '+' ? at + 1 : at;
  }
  std::size_t after_space(std::size_t at) const {
    return source_.size() - strip_left(source_.substr(at)).size();
  }

  void move_to(std::size_t at) {
    line_ += static_cast<int>(std::count(source_.begin() + at_, source_.begin() + at, '\n'));
    at_ = at;
  }
  void emit(Type type, std::string_view text) { tokens_.push_back({type, line_, text}); }
  void take(Type type, std::size_t end) {
    emit(type, source_.substr(at_, end - at_));
    move_to(end);
  }

  std::size_t find_tag() const {
    for (std::size_t at = source_.find('{', at_); at != kNone; at = source_.find('{', at + 1)) {
      const char next = char_at(at + 1);
      if (next == '{' || next == '%' || next == '#') return at;
    }
    return kNone;
  }

  // Emits the text up to a tag, less the white space that the tag removes, and enters the tag.
  void text_before(std::size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    const char sign = char_at(tag + 2);
    if (sign == '-') {
      text = strip_right(text);
    } else if (sign != '+' && source_[tag + 1] != '{') {
      const std::size_t indent = text.rfind('\n') + 1;
      const bool starts_line = indent > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && strip_left(text.substr(indent)).empty()) text = text.substr(0, indent);
    }
    if (!text.empty()) emit(Type::Text, text);
    move_to(after_sign(tag + 2));
  }

  // If a tag closes at `at`, where the text after it begins.
  std::optional<std::size_t> end_of_tag(std::size_t at, std::string_view closer) const {
    const char sign = char_at(at);
    const bool is_print = closer == "}}";
    if (source_.substr(after_sign(at), 2) != closer || (is_print && sign == '+')) return {};
    const std::size_t end = after_sign(at) + 2;
    if (sign == '-') return after_space(end);
    return !is_print && sign != '+' && char_at(end) == '\n' ? end + 1 : end;
  }

  // If the tag whose inside begins at `at` holds `word` alone, where its closer begins.
  std::optional<std::size_t> end_of_lone_word(std::size_t at, std::string_view word) const {
    at = after_space(at);
    if (!source_.substr(at).starts_with(word)) return {};
    at = after_space(at + word.size());
    return end_of_tag(at, "%}") ? std::optional(at) : std::nullopt;
  }

  void comment() {
    std::size_t close = source_.find("#}", at_);
    if (close == kNone) fail_at(line_, "the comment is never closed");
    if (close > at_ && after_sign(close - 1) == close) --close;
    move_to(*end_of_tag(close, "#}"));
  }

  void raw(std::size_t closer) {
    // Unlike other tags, this one keeps the newline after it.
    move_to(source_[closer] == '%' ? closer + 2 : *end_of_tag(closer, "%}"));
    for (std::size_t tag = source_.find("{%", at_); tag != kNone;
         tag = source_.find("{%", tag + 1)) {
      if (const auto end = end_of_lone_word(after_sign(tag + 2), "endraw")) {
        text_before(tag);
        return move_to(*end_of_tag(*end, "%}"));
      }
    }
    fail_at(line_, "`raw` has no `endraw`");
  }

  void inside_tag(Type open, Type close, std::string_view closer) {
    const int first_line = line_;
    emit(open, open == Type::PrintOpen ? "{{" : "{%");
    open_braces_ = 0;
    for (move_to(after_space(at_)); at_ < source_.size(); move_to(after_space(at_))) {
      if (const auto end = end_of_tag(at_, closer); end && open_braces_ == 0) {
        emit(close, closer);
        return move_to(*end);
      }
      const char c = source_[at_];
      if (is_digit(c)) {
        number();
      } else if (is_word(c)) {
        take(Type::Name, after_word(at_));
      } else if (c == '\'' || c == '"') {
        string();
      } else {
        symbol();
      }
    }
    fail_at(first_line, fmt::format("the tag is never closed with `{}`", closer));
  }

  std::size_t after_word(std::size_t at) const {
    while (is_word(char_at(at))) ++at;
    return at;
  }

  std::size_t after_digits(std::size_t at) const {
    while (is_digit(char_at(at)) || (char_at(at) == '_' && is_digit(char_at(at + 1)))) ++at;
    return at;
  }

  void number() {
    if (source_[at_] == '0' && std::string_view("xXoObB").find(char_at(at_ + 1)) != kNone) {
      return take(Type::Integer, after_word(at_));
    }
    const std::size_t whole = after_digits(at_);
    if (source_[at_ - 1] == '.') return take(Type::Integer, whole);  // As in `rows.0.1`.
    std::size_t end = whole;
    if (char_at(end) == '.' && is_digit(char_at(end + 1))) end = after_digits(end + 1);
    if ((char_at(end) == 'e' || char_at(end) == 'E') && is_digit(char_at(after_sign(end + 1)))) {
      end = after_digits(after_sign(end + 1));
    }
    take(end == whole ? Type::Integer : Type::Float, end);
  }

  void symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", ">=", "<="}) {
      if (rest().starts_with(pair)) return take(Type::Symbol, at_ + 2);
    }
    const char c = source_[at_];
    if (std::string_view("+-/*%~[](){}><=.:|,").find(c) == kNone) {
      const std::string_view found = rest().substr(0, utf8::character_at(source_, at_).size);
      fail_at(line_, fmt::format("unexpected character `{}`", found));
    }
    if (c == '{') ++open_braces_;
    if (c == '}' && --open_braces_ < 0) fail_at(line_, "unexpected `}`");
    take(Type::Symbol, at_ + 1);
  }

  void string() {
    std::string text;
    std::size_t at = at_ + 1;
    while (char_at(at) != source_[at_]) {
      if (at + 1 >= source_.size()) fail_at(line_, "the string is never closed");
      if (source_[at] == '\\') {
        at = escape(at + 1, text);
      } else {
        text += source_[at++];
      }
    }
    emit(Type::String, texts_.emplace_back(std::move(text)));
    move_to(at + 1);
  }

  // Decodes the escape whose backslash lies before `at`, and returns its end.
  std::size_t escape(std::size_t at, std::string& text) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = source_[at];
    if (c == 'x') return code_escape(at + 1, 2, 16, text);
    if (c == 'u') return code_escape(at + 1, 4, 16, text);
    if (c == 'U') return code_escape(at + 1, 8, 16, text);
    if (c >= '0' && c <= '7') return code_escape(at, 3, 8, text);
    if (c == 'N' || static_cast<std::uint8_t>(c) >= 0x80) {
      fail_at(line_, "a backslash before `N` or a character outside ASCII is not supported");
    }
    if (const std::size_t letter = kLetters.find(c); letter != kNone) {
      text += kMeanings[letter];
    } else if (c != '\n') {
      text += {'\\', c};
    }
    return at + 1;
  }

  std::size_t code_escape(std::size_t at, std::size_t width, int base, std::string& text) const {
    const std::string_view digits = source_.substr(at, width);
    std::uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    const auto used = static_cast<std::size_t>(end - digits.data());
    if (base == 16 && used != width) fail_at(line_, "an escape in the string has too few digits");
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      fail_at(line_, "an escape in the string is not a Unicode character");
    }
    utf8::append(code, text);
    return at + used;
  }

  std::string_view source_;
  std::deque<std::string>& texts_;
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  int line_ = 1;
  int open_braces_ = 0;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, std::deque<std::string>& texts) {
  if (const std::string_view valid = source.substr(0, utf8::valid_prefix(source));
      valid != source) {
    fail_at(1 + static_cast<int>(std::count(valid.begin(), valid.end(), '\n')),
            "the text is not UTF-8; save the template in that encoding");
  }
  return Lexer(source, texts).run();
}

void fail_at(int line, std::string_view cause) { fail_input("line {}: {}", line, cause); }

}  // namespace graft::jinja
