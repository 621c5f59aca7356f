#include "jinja/formatting.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "jinja/numbers.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

struct Field {
  char fill = ' ';
  /// One of `<^>`, or `=` to pad after the sign.
  char align = '>';
  bool plus = false;
  std::size_t width = 0;
  std::optional<std::size_t> precision;
  char type = 's';
};

// Takes the first character if it is one of `choices`, and gives 0 otherwise.
char take(std::string_view& text, std::string_view choices) {
  if (text.empty() || choices.find(text[0]) == kNone) return 0;
  const char first = text[0];
  text.remove_prefix(1);
  return first;
}

std::optional<std::size_t> take_count(std::string_view& text) {
  std::uint16_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return count;
}

void take_sizes(std::string_view& text, Field& field) {
  field.width = take_count(text).value_or(0);
  if (take(text, ".")) field.precision = take_count(text).value_or(0);
}

std::string unpadded(Value value, const Field& field) {
  if (field.type == 's') {
    const std::string_view text = value.as_string();
    return std::string(text.substr(0, character_offset(text, field.precision.value_or(kNone))));
  }
  const std::string_view sign = field.plus ? "+" : "";
  if (std::string_view("dxXo").find(field.type) != kNone) {
    if (field.precision) fail_input("a precision for an integer is not supported");
    return fmt::format(fmt::runtime(fmt::format("{{:{}{}}}", sign, field.type)),
                       value.as_integer());
  }
  constexpr std::size_t kMaxPrecision = 100;
  const std::size_t precision = field.precision.value_or(6);
  if (precision > kMaxPrecision || !std::isfinite(value.as_double())) {
    fail_input("formatting {} with {} digits is not supported", value.as_double(), precision);
  }
  return fmt::format(fmt::runtime(fmt::format("{{:{}.{}{}}}", sign, precision, field.type)),
                     value.as_double());
}

void append_field(Sandbox& sandbox, Value value, const Field& field, std::string& out) {
  std::string text = unpadded(value, field);
  const std::size_t padding = field.width - std::min(field.width, count_characters(text));
  std::size_t after = 0;
  if (field.align == '<') after = padding;
  if (field.align == '^') after = padding - padding / 2;
  const bool after_sign = field.align == '=' && (text.starts_with('-') || text.starts_with('+'));
  text.insert(after_sign ? 1 : 0, padding - after, field.fill);
  out.append(text).append(after, field.fill);
  sandbox.check_text_size(out.size());
}

Value named_argument(Sandbox& sandbox, Values entries, std::string_view name) {
  const Value* found = find_entry(sandbox, entries, Value::string(name));
  if (found == nullptr) fail_input("the format's field `{:.40}` is missing or not supported", name);
  return *found;
}

Value numbered_argument(Values values, std::size_t index) {
  if (index >= values.size()) fail_input("the format has more fields than values");
  return values[index];
}

Field take_percent_field(std::string_view& text) {
  Field field;
  bool zero = false;
  while (const char flag = take(text, "-+0")) {
    if (flag == '-') field.align = '<';
    field.plus = field.plus || flag == '+';
    zero = zero || flag == '0';
  }
  take_sizes(text, field);
  field.type = take(text, "srdixXofeg");
  if (field.type == 0) fail_input("the format `%{:.1}` is not supported", text);
  if (field.type == 'i') field.type = 'd';
  if (zero && field.align != '<' && field.type != 's' && field.type != 'r') {
    field.fill = '0';
    field.align = '=';
  }
  return field;
}

Field brace_field(std::string_view specification, Value value) {
  std::string_view text = specification;
  Field field;
  const bool has_fill = text.size() > 1 && std::string_view("<^>").find(text[1]) != kNone;
  if (has_fill) field.fill = take(text, text);
  field.align = take(text, "<^>");
  field.plus = take(text, "+") != 0;
  const bool zero = take(text, "0") != 0;
  if (zero && !has_fill) field.fill = '0';
  take_sizes(text, field);
  field.type = take(text, "sdxXofeg");
  if (field.type == 0 && !value.is(Kind::Float)) field.type = value.is_integral() ? 'd' : 's';
  if (field.type == 0 || !text.empty()) {
    fail_input("the format `{:.40}` is not supported for {}", specification, value.type_name());
  }
  if (field.align == 0 && field.type == 's') field.align = '<';
  if (field.align == 0) field.align = zero ? '=' : '>';
  return field;
}

// `text` is what stands between the braces.
void append_brace_field(const Call& call, std::string_view text, std::size_t& next,
                        std::string& out) {
  const std::string_view name = text.substr(0, text.find_first_of("!:"));
  text.remove_prefix(name.size());
  std::string_view digits = name;
  const std::optional<std::size_t> index = name.empty() ? next++ : take_count(digits);
  Value value = index && digits.empty() ? numbered_argument(call.positional, *index)
                                        : named_argument(call.sandbox, call.keywords, name);
  if (take(text, "!")) {
    const char conversion = take(text, "rs");
    if (conversion == 0) fail_input("the conversion `!{:.1}` is not supported", text);
    value = conversion == 'r' ? to_repr(call.sandbox, value) : to_string(call.sandbox, value);
  }
  take(text, ":");
  if (text.empty()) value = to_string(call.sandbox, value);
  append_field(call.sandbox, value, brace_field(text, value), out);
}

std::string_view plain_pattern(Value pattern) {
  if (pattern.is_markup()) fail_input("formatting the result of `safe` is not supported");
  return pattern.text();
}

// Moves the text before the first of `marks` to `out`, and takes that mark.
char copy_until(std::string_view& text, std::string_view marks, std::string& out) {
  const std::string_view plain = text.substr(0, text.find_first_of(marks));
  out += plain;
  text.remove_prefix(plain.size());
  return take(text, marks);
}

std::string_view take_until(std::string_view& text, char closer) {
  const std::size_t end = text.find(closer);
  if (end == kNone) fail_input("a field of the format is never closed with `{}`", closer);
  const std::string_view inside = text.substr(0, end);
  text.remove_prefix(end + 1);
  return inside;
}

}  // namespace

Value format_percent(Sandbox& sandbox, Value pattern, Value values) {
  const Values given = values.is(Kind::Tuple) ? values.items() : Values(&values, 1);
  std::string_view text = plain_pattern(pattern);
  sandbox.spend(text.size());
  std::string out;
  std::size_t next = 0;
  while (copy_until(text, "%", out)) {
    if (take(text, "%")) {
      out += '%';
      continue;
    }
    Value value = values.is(Kind::Dict) && take(text, "(")
                      ? named_argument(sandbox, values.items(), take_until(text, ')'))
                      : numbered_argument(given, next++);
    Field field = take_percent_field(text);
    if (field.type == 'd' && value.is(Kind::Float)) value = truncate(value.as_double());
    if (field.type == 's' || field.type == 'r') {
      value = field.type == 's' ? to_string(sandbox, value) : to_repr(sandbox, value);
      field.type = 's';
    }
    append_field(sandbox, value, field, out);
  }
  // Python takes whatever has `[]`, but for tuples and strings, as a mapping, which may go unused.
  const bool is_mapping = values.is(Kind::Dict) || values.is(Kind::List) ||
                          values.is(Kind::Range) || values.is(Kind::Undefined);
  if (next < given.size() && !is_mapping) fail_input("the format has fewer fields than values");
  return sandbox.copy(out);
}

Value format_braces(const Call& call) {
  std::string_view text = plain_pattern(call.self);
  call.sandbox.spend(text.size());
  std::string out;
  std::size_t next = 0;
  while (const char brace = copy_until(text, "{}", out)) {
    if (take(text, {&brace, 1})) {
      out += brace;
    } else if (brace == '{') {
      append_brace_field(call, take_until(text, '}'), next, out);
    } else {
      fail_input("the format has a `}}` that closes nothing");
    }
  }
  return call.sandbox.copy(out);
}

}  // namespace graft::jinja
