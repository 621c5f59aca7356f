#include <cmath>
#include <string>

#include "base/utf8.h"
#include "jinja/builtins.h"
#include "jinja/formatting.h"
#include "jinja/numbers.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

Value as_string(const Call& call) { return to_string(call.sandbox, call.only_self()); }

Value safe(const Call& call) { return Value::string(as_string(call).text(), true); }

Value escape(const Call& call) { return escape_html(call.sandbox, call.only_self()); }

template <std::string (*Convert)(std::string_view)>
Value change_case(const Call& call) {
  return call.sandbox.copy(Convert(as_string(call).text()), call.self.is_markup());
}

// Jinja's words are not those of Python's `title`: only spaces, hyphens and opening brackets end
// one.
std::string title_words(std::string_view text) {
  const auto is_gap = [&](std::size_t at) {
    return std::string_view("-({[<").find(text[at]) != std::string_view::npos ||
           is_space(utf8::character_at(text, at).code);
  };
  std::string out;
  while (!text.empty()) {
    const std::size_t first = utf8::character_at(text, 0).size;
    std::size_t end = first;
    while (end < text.size() && is_gap(end) == is_gap(0)) end += utf8::character_at(text, end).size;
    out += to_upper(text.substr(0, first)) + to_lower(text.substr(first, end - first));
    text.remove_prefix(end);
  }
  return out;
}

Value title(const Call& call) { return call.sandbox.copy(title_words(as_string(call).text())); }

Value trim(const Call& call) {
  const std::string_view text = to_string(call.sandbox, call.self).text();
  return Value::string(strip_characters(call, text, true, true), call.self.is_markup());
}

Value replace(const Call& call) {
  const auto [old, replacement, count] = call.bind({"old", "new", "count"}, 2);
  Sandbox& sandbox = call.sandbox;
  return replace_text(call, to_string(sandbox, call.self).text(), to_string(sandbox, *old),
                      to_string(sandbox, *replacement), is_given(count) ? count : std::nullopt);
}

// A width in spaces, or the text itself.
std::string_view indentation(Sandbox& sandbox, Value width) {
  if (width.is(Kind::String)) return width.text();
  return combine(sandbox, Operator::Multiply, Value::string(" "), width).text();
}

Value indent(const Call& call) {
  const auto [width, first, blank] = call.bind({"width", "first", "blank"});
  const std::string_view margin = indentation(call.sandbox, width.value_or(Value::integer(4)));
  const std::string_view text = call.sandbox.concatenate(call.self.as_string(), "\n");
  const Values lines = split_lines(call.sandbox, text, false);
  std::string out;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out += '\n';
    if (i == 0 ? is_true(first) : is_true(blank) || lines[i].truthy()) out += margin;
    out += lines[i].text();
    call.sandbox.check_text_size(out.size());
  }
  return call.sandbox.copy(out, call.self.is_markup());
}

Value format(const Call& call) {
  if (!call.positional.empty() && !call.keywords.empty()) {
    fail_input("`format` takes its values by position or by name, not both");
  }
  return format_percent(call.sandbox, to_string(call.sandbox, call.self),
                        call.keywords.empty() ? Value::sequence(Kind::Tuple, call.positional)
                                              : Value::sequence(Kind::Dict, call.keywords));
}

// transformers' own, which takes the options of `json.dumps` and escapes no HTML.
Value tojson(const Call& call) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      call.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = is_true(ensure_ascii), .sort_keys = is_true(sort_keys)};
  if (is_given(width)) {
    style.indent = indentation(call.sandbox, *width);
    style.item_separator = ",";
  }
  if (is_given(separators)) {
    const Values pair = iterate(call.sandbox, *separators);
    if (pair.size() != 2) fail_input("`tojson` needs two separators, not {}", pair.size());
    style.item_separator = pair[0].as_string();
    style.key_separator = pair[1].as_string();
  }
  return to_json(call.sandbox, call.self, style);
}

Value fallback(const Call& call) {
  const auto [value, if_false] = call.bind({"default_value", "boolean"});
  const bool replaced = call.self.is(Kind::Undefined) || (is_true(if_false) && !call.self.truthy());
  return replaced ? value.value_or(Value::string("")) : call.self;
}

// The subject as a float, if it is a number or spells one.
std::optional<Value> read_float(const Call& call) {
  if (call.self.is_number() || call.self.is(Kind::Undefined))
    return Value::real(call.self.as_double());
  if (!call.self.is(Kind::String)) return std::nullopt;
  const std::string_view text = call.self.text();
  call.sandbox.spend(text.size());
  for (std::size_t at = 0; at < text.size(); at += utf8::character_at(text, at).size) {
    if (const auto [code, size] = utf8::character_at(text, at); size > 1 && is_decimal(code)) {
      fail_input("`{}` is not supported for digits outside ASCII", call.name);
    }
  }
  return parse_float(text);
}

Value to_float(const Call& call) {
  return read_float(call).value_or(call.bind({"default"})[0].value_or(Value::real(0)));
}

Value to_int(const Call& call) {
  const auto [otherwise, base] = call.bind({"default", "base"});
  if (call.self.is(Kind::Int)) return call.self;
  const std::optional<Value> number = read_float(call);
  if (call.self.is(Kind::String)) {
    const int radix = base ? static_cast<int>(base->as_integer()) : 10;
    if (const std::optional<Value> whole = parse_integer(call.self.text(), radix)) return *whole;
  }
  // Jinja gives the default for the text "inf", but fails on the number.
  const bool is_unreadable = !number || std::isnan(number->as_double()) ||
                             (call.self.is(Kind::String) && std::isinf(number->as_double()));
  return is_unreadable ? otherwise.value_or(Value::integer(0)) : truncate(number->as_double());
}

Value absolute(const Call& call) {
  const Value number = call.only_self();
  if (number.is(Kind::Float)) return Value::real(std::abs(number.as_double()));
  return calculate(Operator::Multiply, number, Value::integer(number.as_number() < 0 ? -1 : 1));
}

Value round(const Call& call) {
  constexpr std::int64_t kMaxDigits = 18;
  const auto [precision, method] = call.bind({"precision", "method"});
  const std::int64_t digits = precision ? precision->as_integer() : 0;
  if (digits < 0 || digits > kMaxDigits)
    fail_input("`round` to {} digits is not supported", digits);
  const std::string_view way = method ? method->as_string() : "common";
  if (way == "common") {
    if (call.self.is_integral()) return Value::integer(call.self.as_integer());
    // Like Python, through decimal digits: 2.675 is a little less than that, and gives 2.67.
    return *parse_float(fmt::format("{:.{}f}", call.self.as_double(), digits));
  }
  if (way != "ceil" && way != "floor") fail_input("`round` has no method `{:.40}`", way);
  const Value scale = calculate(Operator::Power, Value::integer(10), Value::integer(digits));
  const double scaled = calculate(Operator::Multiply, call.self, scale).as_double();
  return calculate(Operator::Divide,
                   truncate(way == "ceil" ? std::ceil(scaled) : std::floor(scaled)), scale);
}

constexpr Builtin kFilters[] = {
    {"abs", absolute},
    {"capitalize", change_case<capitalize>},
    {"d", fallback},
    {"default", fallback},
    {"e", escape},
    {"escape", escape},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"lower", change_case<to_lower>},
    {"replace", replace},
    {"round", round},
    {"safe", safe},
    {"string", as_string},
    {"title", title},
    {"tojson", tojson},
    {"trim", trim},
    {"upper", change_case<to_upper>},
};

}  // namespace

Builtins scalar_filters() { return kFilters; }

}  // namespace graft::jinja
