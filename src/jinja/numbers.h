#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "jinja/operators.h"
#include "jinja/value.h"

namespace graft::jinja {

/// Python's arithmetic on two numbers. An integer result beyond 64 bits throws InputError.
Value calculate(Operator operation, Value left, Value right);

/// Drops the fraction of a finite number.
Value truncate(double number);

/// As Python's `int` and `float` read ASCII. Base 0 takes the base from a prefix such as `0x`.
/// Empty if the text is no number, or an integer beyond 64 bits.
std::optional<Value> parse_integer(std::string_view text, int base);
std::optional<Value> parse_float(std::string_view text);

/// As Python prints a float: the fewest digits that read back as the same number.
std::string float_text(double number);

}  // namespace graft::jinja
