#pragma once

#include <optional>
#include <string_view>

#include "jinja/sandbox.h"
#include "jinja/value.h"

namespace graft::jinja {

/// Python's `str`, except that markup stays markup. Throws InputError for what Python prints with
/// its address.
Value to_string(Sandbox& sandbox, Value value);

/// Python's `repr`.
Value to_repr(Sandbox& sandbox, Value value);

/// The value as markup: escaped, unless it is markup already.
Value escape_html(Sandbox& sandbox, Value value);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

Value to_json(Sandbox& sandbox, Value value, const JsonStyle& style);

}  // namespace graft::jinja
