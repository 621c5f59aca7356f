#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/strings.h"
#include "base/utf8.h"
#include "jinja/access.h"
#include "jinja/builtins.h"
#include "jinja/formatting.h"
#include "jinja/operators.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

// Markup's own versions of these methods escape their arguments and mark their results.
std::string_view plain_text(const Call& call) {
  if (call.self.is_markup()) fail_input("`{}` on the result of `safe` is not supported", call.name);
  return call.self.text();
}

std::size_t limit_of(const Argument& count) {
  return count && count->as_integer() >= 0 ? static_cast<std::size_t>(count->as_integer()) : kNone;
}

std::size_t find_last(Sandbox& sandbox, std::string_view text, std::string_view part) {
  const std::size_t found = text.rfind(part);
  sandbox.spend_on_text((text.size() - (found == kNone ? 0 : found)) * part.size());
  return found;
}

std::string_view separator_of(Value value) {
  if (value.as_string().empty()) fail_input("the separator is empty");
  return value.text();
}

template <bool Left, bool Right>
Value strip_method(const Call& call) {
  return Value::string(strip_characters(call, call.self.text(), Left, Right),
                       call.self.is_markup());
}

template <std::string (*Convert)(std::string_view)>
Value case_method(const Call& call) {
  return call.sandbox.copy(Convert(call.only_self().text()), call.self.is_markup());
}

std::string_view first_word(std::string_view text) {
  std::size_t end = 0;
  while (end < text.size() && !is_space(utf8::character_at(text, end).code)) {
    end += utf8::character_at(text, end).size;
  }
  return text.substr(0, end);
}

std::string_view last_word(std::string_view text) {
  std::size_t start = text.size();
  while (start > 0 && !is_space(utf8::character_before(text, start).code)) {
    start -= utf8::character_before(text, start).size;
  }
  return text.substr(start);
}

template <bool FromRight>
Value split(const Call& call) {
  const auto [separator, count] = call.bind({"sep", "maxsplit"});
  const std::size_t limit = limit_of(count);
  std::string_view text = plain_text(call);
  std::vector<Value> parts;
  const auto cut = [&](std::size_t size, std::size_t gap) {
    call.sandbox.spend(1);
    parts.push_back(
        Value::string(FromRight ? text.substr(text.size() - size) : text.substr(0, size)));
    FromRight ? text.remove_suffix(size + gap) : text.remove_prefix(size + gap);
  };
  if (is_given(separator)) {
    const std::string_view gap = separator_of(*separator);
    while (parts.size() < limit) {
      const std::size_t at = FromRight ? find_last(call.sandbox, text, gap) : find_text(text, gap);
      if (at == kNone) break;
      cut(FromRight ? text.size() - at - gap.size() : at, gap.size());
    }
    cut(text.size(), 0);
  } else {
    while (!(text = FromRight ? strip_right(text) : strip_left(text)).empty()) {
      const std::string_view word = FromRight ? last_word(text) : first_word(text);
      cut(parts.size() < limit ? word.size() : text.size(), 0);
    }
  }
  if (FromRight) std::reverse(parts.begin(), parts.end());
  return call.sandbox.copy(Kind::List, parts);
}

template <bool FromRight>
Value partition(const Call& call) {
  const std::string_view text = plain_text(call);
  std::string_view gap = separator_of(call.only_argument("sep"));
  std::size_t at = FromRight ? find_last(call.sandbox, text, gap) : find_text(text, gap);
  if (at == kNone) {
    at = FromRight ? 0 : text.size();
    gap = "";
  }
  const Value parts[] = {Value::string(text.substr(0, at)), Value::string(gap),
                         Value::string(text.substr(at + gap.size()))};
  return call.sandbox.copy(Kind::Tuple, parts);
}

/// The arguments `(sub, start, end)`.
struct Search {
  Value wanted;
  /// Empty if `start` lies past `end`, where not even empty text is found.
  std::optional<std::string_view> window;
};

Search search_of(const Call& call) {
  const auto [wanted, start, end] = call.bind({"sub", "start", "end"}, 1);
  if (!start && !end) return {*wanted, call.self.text()};
  const Value none = Value::none();
  const auto cut = [&](Value from, Value to) {
    return get_slice(call.sandbox, call.self, from, to, none).text();
  };
  const std::string_view head = cut(none, end.value_or(none));
  const std::size_t skipped = call.self.text().size() - cut(start.value_or(none), none).size();
  const bool past_text = is_given(start) && start->as_number() > length(call.sandbox, call.self);
  if (past_text || skipped > head.size()) return {*wanted, std::nullopt};
  return {*wanted, head.substr(skipped)};
}

template <bool AtEnd>
Value has_affix(const Call& call) {
  const Search search = search_of(call);
  for (const Value& affix :
       search.wanted.is(Kind::Tuple) ? search.wanted.items() : Values(&search.wanted, 1)) {
    const std::string_view text = affix.as_string();
    call.sandbox.spend(1 + text.size() / 32);
    if (search.window &&
        (AtEnd ? search.window->ends_with(text) : search.window->starts_with(text))) {
      return Value::boolean(true);
    }
  }
  return Value::boolean(false);
}

template <bool FromRight, bool MustFind>
Value find(const Call& call) {
  const auto [wanted, window] = search_of(call);
  const std::string_view part = wanted.as_string();
  std::size_t at = kNone;
  if (window) at = FromRight ? find_last(call.sandbox, *window, part) : find_text(*window, part);
  if (at == kNone && MustFind) fail_input("`{}` does not find `{:.40}`", call.name, part);
  if (at == kNone) return Value::integer(-1);
  return Value::natural(count_characters({call.self.text().data(), window->data() + at}));
}

Value count(const Call& call) {
  const auto [wanted, window] = search_of(call);
  const std::string_view part = wanted.as_string();
  if (!window) return Value::integer(0);
  if (part.empty()) return Value::natural(count_characters(*window) + 1);
  std::size_t total = 0;
  for (std::size_t at = 0; (at = find_text(*window, part, at)) != kNone; at += part.size()) ++total;
  call.sandbox.spend(total);
  return Value::natural(total);
}

template <bool AtEnd>
Value remove_affix(const Call& call) {
  std::string_view text = plain_text(call);
  const std::string_view affix = call.only_argument("affix").as_string();
  if (AtEnd && text.ends_with(affix)) text.remove_suffix(affix.size());
  if (!AtEnd && text.starts_with(affix)) text.remove_prefix(affix.size());
  return Value::string(text);
}

Value replace(const Call& call) {
  const auto [old, replacement, limit] = call.bind({"old", "new", "count"}, 2);
  return replace_text(call, plain_text(call), *old, *replacement, limit);
}

Value join(const Call& call) {
  return join_text(call.sandbox, iterate(call.sandbox, call.only_argument("iterable")),
                   plain_text(call));
}

Value splitlines(const Call& call) {
  const bool keep_ends = is_true(call.bind({"keepends"})[0]);
  return Value::sequence(Kind::List, split_lines(call.sandbox, plain_text(call), keep_ends));
}

bool has_character(const Call& call, bool (*test)(char32_t), bool outcome) {
  const std::string_view text = call.only_self().text();
  call.sandbox.spend(text.size());
  for (std::size_t at = 0; at < text.size(); at += utf8::character_at(text, at).size) {
    if (test(utf8::character_at(text, at).code) == outcome) return true;
  }
  return false;
}

template <bool (*Test)(char32_t)>
Value consists_of(const Call& call) {
  return Value::boolean(call.self.truthy() && !has_character(call, Test, false));
}

template <bool (*IsCase)(char32_t)>
Value has_only_case(const Call& call) {
  const auto is_other_case = [](char32_t code) { return is_cased(code) && !IsCase(code); };
  return Value::boolean(has_character(call, IsCase, true) &&
                        !has_character(call, is_other_case, true));
}

bool is_alphanumeric(char32_t code) { return is_alpha(code) || is_numeral(code); }

// Python counts some numerals, such as superscripts, by a property that utf8proc lacks.
bool is_digit(char32_t code) {
  if (is_numeral(code) && !is_decimal(code)) {
    fail_input("`isdigit` is not supported for U+{:04X}", static_cast<std::uint32_t>(code));
  }
  return is_decimal(code);
}

constexpr Builtin kMethods[] = {
    {"split", split<false>},
    {"strip", strip_method<true, true>},
    {"lstrip", strip_method<true, false>},
    {"rstrip", strip_method<false, true>},
    {"startswith", has_affix<false>},
    {"endswith", has_affix<true>},
    {"replace", replace},
    {"rsplit", split<true>},
    {"splitlines", splitlines},
    {"partition", partition<false>},
    {"rpartition", partition<true>},
    {"find", find<false, false>},
    {"rfind", find<true, false>},
    {"index", find<false, true>},
    {"rindex", find<true, true>},
    {"count", count},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"join", join},
    {"format", format_braces},
    {"lower", case_method<to_lower>},
    {"upper", case_method<to_upper>},
    {"capitalize", case_method<capitalize>},
    {"title", case_method<to_title>},
    {"isspace", consists_of<is_space>},
    {"isalpha", consists_of<is_alpha>},
    {"isalnum", consists_of<is_alphanumeric>},
    {"isdecimal", consists_of<is_decimal>},
    {"isdigit", consists_of<is_digit>},
    {"islower", has_only_case<is_lower>},
    {"isupper", has_only_case<is_upper>},
    // clang-format off
    {"casefold"}, {"center"}, {"encode"}, {"expandtabs"}, {"format_map"}, {"isascii"},
    {"isidentifier"}, {"isnumeric"}, {"isprintable"}, {"istitle"}, {"ljust"}, {"maketrans"},
    {"rjust"}, {"swapcase"}, {"translate"}, {"zfill"},
    // clang-format on
};

}  // namespace

Builtins string_methods() { return kMethods; }

std::string_view strip_characters(const Call& call, std::string_view text, bool left, bool right) {
  const Argument characters = call.bind({"chars"})[0];
  if (!is_given(characters)) {
    if (left) text = strip_left(text);
    return right ? strip_right(text) : text;
  }
  const std::string_view set = characters->as_string();
  const auto is_in_set = [&](std::size_t at) {
    call.sandbox.spend(1 + set.size() / 32);
    return set.find(text.substr(at, utf8::character_at(text, at).size)) != kNone;
  };
  while (left && !text.empty() && is_in_set(0))
    text.remove_prefix(utf8::character_at(text, 0).size);
  while (right && !text.empty()) {
    const std::size_t last = text.size() - utf8::character_before(text, text.size()).size;
    if (!is_in_set(last)) break;
    text = text.substr(0, last);
  }
  return text;
}

Value replace_text(const Call& call, std::string_view text, Value old, Value replacement,
                   const Argument& count) {
  const std::string_view part = old.as_string();
  const std::string_view other = replacement.as_string();
  std::string out;
  std::size_t copied = 0;
  std::size_t at = find_text(text, part);
  if (at == kNone) return Value::string(text);
  for (std::size_t left = limit_of(count); left > 0 && at != kNone; --left) {
    out.append(text.substr(copied, at - copied)).append(other);
    call.sandbox.spend(1);
    call.sandbox.check_text_size(out.size());
    copied = at + part.size();
    if (copied == text.size()) break;
    // Empty text is found once before each character.
    at = part.empty() ? at + utf8::character_at(text, at).size : find_text(text, part, copied);
  }
  return call.sandbox.copy(out.append(text.substr(copied)));
}

Values split_lines(Sandbox& sandbox, std::string_view text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  std::vector<Value> lines;
  std::size_t start = 0;
  sandbox.spend(text.size());
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    const std::size_t end = at + (text.substr(at, 2) == "\r\n" ? 2 : size);
    if (kBreaks.find(code) != kNone) {
      lines.push_back(Value::string(text.substr(start, (keep_ends ? end : at) - start)));
      start = end;
    }
    at = end;
  }
  if (start < text.size()) lines.push_back(Value::string(text.substr(start)));
  return sandbox.copy(Kind::List, lines).items();
}

Value join_text(Sandbox& sandbox, Values items, std::string_view separator) {
  std::string out;
  sandbox.spend(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    out.append(i > 0 ? separator : "").append(items[i].as_string());
    sandbox.check_text_size(out.size());
  }
  return sandbox.copy(out);
}

}  // namespace graft::jinja
