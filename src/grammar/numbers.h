#pragma once

#include <compare>
#include <cstdint>
#include <limits>

#include "grammar/automaton.h"

namespace graft::grammar {

/// Holds each of JSON's 64-bit integers and doubles exactly.
using Number = long double;

/// What a schema asks of a number.
struct NumberLimits {
  static constexpr Number kInfinity = std::numeric_limits<Number>::infinity();

  Number minimum = -kInfinity;
  Number maximum = kInfinity;
  Number exclusive_minimum = -kInfinity;
  Number exclusive_maximum = kInfinity;
  /// 0 for any number, 1 for any integer.
  std::uint32_t multiple_of = 0;

  /// Adds the limits of `other`. Throws InputError if the multiple becomes too large.
  void narrow(const NumberLimits& other);
  bool contains(Number value) const;
  auto operator<=>(const NumberLimits&) const = default;
};

/// JSON numbers that are finite and within `limits`, also after rounding to a double.
Automaton compile_numbers(const NumberLimits& limits, Budget& budget);

}  // namespace graft::grammar
