#pragma once

#include <charconv>
#include <cmath>
#include <functional>
#include <optional>
#include <type_traits>

#include "base/json.h"
#include "base/units.h"
#include "platform/error.h"

// How an option's text reaches the variable that holds it. Every front end takes this one way.
namespace graft::config {

[[noreturn]] void refuse_value(std::string_view text, std::string_view expected);

// Each throws InputError unless the whole text is a value of the type.
void read_value(std::string_view text, bool& value);
template <class Number>
  requires std::is_arithmetic_v<Number>
void read_value(std::string_view text, Number& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + text.starts_with('+'), end, value);
  if (error == std::errc::result_out_of_range) fail_input("{:.100} is out of range", text);
  if (error == std::errc() && stop == end && std::isfinite(value)) return;
  if (std::is_floating_point_v<Number>) refuse_value(text, "a number such as 0.5 or 2e-4");
  refuse_value(text, std::is_signed_v<Number> ? "a whole number" : "a whole number, 0 or more");
}
/// Not empty, since that would pass for an option that was not given.
void read_value(std::string_view text, std::string& value);
void read_value(std::string_view text, Path& value);
inline void read_value(std::string_view text, std::optional<std::string>& value) { value = text; }
/// Separated by commas.
void read_value(std::string_view text, std::vector<std::string>& value);
template <class Value>
void read_value(std::string_view text, std::optional<Value>& value) {
  read_value(text, value.emplace());
}

struct Field {
  /// As Python's stubs write it. Empty if Python lacks the option.
  std::string type;
  std::function<void(std::string_view)> set;
  /// Null if nothing is set.
  std::function<Json()> get = [] { return Json(); };
  /// Such as "lora|full", if it takes one of a few words.
  std::string words;
  /// Each value adds to the others. Paths may also follow one another, as a shell expands them.
  bool is_repeatable = false;
  bool is_path_list = false;
};

template <class Value>
using Unwrapped = typename decltype(std::optional(std::declval<Value>()))::value_type;

inline Field field(Field made) { return made; }

/// For a variable of a type that `read_value` reads.
template <class Value>
Field field(Value& target) {
  using Plain = Unwrapped<Value>;
  const auto get = [&target]() -> Json {
    if constexpr (requires { target.empty(); }) {
      if (target.empty()) return {};
    }
    const std::optional<Plain>& value = target;
    return value ? Json(*value) : Json();
  };
  return {std::is_same_v<Plain, bool>          ? "bool"
          : std::is_integral_v<Plain>          ? "int"
          : std::is_floating_point_v<Plain>    ? "float"
          : std::is_same_v<Plain, Path>        ? "PathLike"
          : std::is_same_v<Plain, std::string> ? "str"
                                               : "str | Sequence[str]",
          [&target](std::string_view text) { read_value(text, target); }, get};
}

Field choice_by_index(std::string_view words, std::function<void(int)> set,
                      std::function<std::optional<int>()> get);

/// `words` name the enumerators in their order. "|a|b" leaves the first without a name.
template <class Enum>
Field choice(Enum& target, std::string_view words) {
  return choice_by_index(
      words, [&target](int index) { target = static_cast<Unwrapped<Enum>>(index); },
      [&target] {
        const std::optional value = target;
        return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
      });
}

/// Bytes, written as in "8GB".
template <class Count>
Field size(std::optional<Count>& target) {
  return {"str | int", [&target](std::string_view text) { target = parse_bytes(text); },
          field(target).get};
}

/// For a switch such as --no-shuffle.
Field inverted(bool& target);
/// These may be repeated. `names` splits each value at commas, and `texts` does not.
Field names(std::vector<std::string>& target);
Field texts(std::vector<std::string>& target);
Field paths(std::string& first, std::vector<std::string>& more);

}  // namespace graft::config
