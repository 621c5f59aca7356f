#include "grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>
#include <string>

#include "grammar/pattern.h"
#include "platform/error.h"

namespace graft::grammar {
namespace {

// On each side of the point. Every 64-bit integer fits.
constexpr std::size_t kMaxDigits = 20;
constexpr Number kBeyondDigits = 1e21L;
constexpr std::uint64_t kMaxMultiple = 1000;

/// The digits of a bound's magnitude.
struct Decimal {
  template <class Float>
  explicit Decimal(Float value) {
    // The smallest double has 324 digits after the point.
    std::array<char, 400> buffer{};
    const auto printed = std::to_chars(buffer.data(), buffer.data() + buffer.size(),
                                       value > 0 ? value : 0, std::chars_format::fixed);
    const std::string text(buffer.data(), printed.ptr);
    whole = text.substr(0, text.find('.'));
    if (whole.size() < text.size()) fraction = text.substr(whole.size() + 1);
  }

  std::string whole;
  std::string fraction;
};

template <class T>
int order_of(T a, T b) {
  if (a == b) return 0;
  return a < b ? -1 : 1;
}

/// A number as far as it is read.
struct Reading {
  bool is_negative = false;
  bool has_point = false;
  bool is_zero = false;
  /// On the present side of the point.
  std::size_t digits = 0;
  /// How the digits compare with those of the smallest and the largest magnitude.
  std::array<int, 2> orders{};

  auto operator<=>(const Reading&) const = default;
};

/// The numbers of one sign, by their magnitude.
class Magnitudes {
 public:
  template <class Float>
  Magnitudes(Float min, Float max)
      : is_empty_(max<0 || min> max), bounds_{Decimal(min), Decimal(max)} {}

  std::optional<Reading> add_digit(Reading reading, char digit) const {
    if (is_empty_ || reading.is_zero || reading.digits == kMaxDigits) return std::nullopt;
    if (!reading.has_point && reading.digits == bounds_[1].whole.size()) return std::nullopt;
    for (std::size_t side = 0; side < 2; ++side) {
      const std::string& theirs = reading.has_point ? bounds_[side].fraction : bounds_[side].whole;
      if (reading.orders[side] != 0) continue;
      reading.orders[side] =
          order_of(digit, reading.digits < theirs.size() ? theirs[reading.digits] : '0');
    }
    reading.is_zero = !reading.has_point && reading.digits == 0 && digit == '0';
    ++reading.digits;
    return reading;
  }

  Reading add_point(const Reading& reading) const {
    Reading after{.is_negative = reading.is_negative, .has_point = true, .orders = reading.orders};
    for (std::size_t side = 0; side < 2; ++side) {
      const int by_length = order_of(reading.digits, bounds_[side].whole.size());
      if (by_length != 0) after.orders[side] = by_length;
    }
    return after;
  }

  bool contains(Reading reading) const {
    if (reading.digits == 0) return false;
    if (!reading.has_point) reading = add_point(reading);
    const bool has_all_of_min = reading.digits >= bounds_[0].fraction.size();
    return (reading.orders[0] > 0 || (reading.orders[0] == 0 && has_all_of_min)) &&
           reading.orders[1] <= 0;
  }

 private:
  bool is_empty_;
  std::array<Decimal, 2> bounds_;
};

template <class Float>
Automaton between(Float min, Float max, bool has_fractions, Budget& budget) {
  const Magnitudes positive(min, max);
  const Magnitudes negative(-max, min < 0 ? -min : Float{-1});
  return Automaton::explore(Reading(), budget, [&](const Reading& reading, const auto& add) {
    const Magnitudes& magnitudes = reading.is_negative ? negative : positive;
    if (reading == Reading()) add('-', '-', Reading{.is_negative = true});
    if (has_fractions && !reading.has_point && reading.digits > 0) {
      add('.', '.', magnitudes.add_point(reading));
    }
    for (char digit = '0'; digit <= '9'; ++digit) {
      if (const auto next = magnitudes.add_digit(reading, digit)) add(digit, digit, *next);
    }
    return magnitudes.contains(reading);
  });
}

Automaton multiples(std::uint32_t factor, Budget& budget) {
  return Automaton::explore(std::uint32_t{0}, budget, [&](std::uint32_t rest, const auto& add) {
    add('-', '-', rest);
    for (std::uint32_t digit = 0; digit < 10; ++digit) {
      add('0' + digit, '0' + digit, (rest * 10 + digit) % factor);
    }
    return rest == 0;
  });
}

Number within_digits(Number value) { return std::clamp(value, -kBeyondDigits, kBeyondDigits); }

Number first_integer(Number from, Number above) {
  above = within_digits(above);
  // Far from zero, adding one may change nothing.
  const Number next = std::max(std::floor(above) + 1, std::nextafter(above, 2 * kBeyondDigits));
  return std::ceil(std::max(within_digits(from), next));
}

// Rounding keeps order, so a text at or above this double is read as a value at or above it.
double first_double(Number from, Number above) {
  from = within_digits(from);
  above = within_digits(above);
  const auto nearest = static_cast<double>(std::max(from, above));
  return nearest >= from && nearest > above ? nearest : std::nextafter(nearest, HUGE_VAL);
}

}  // namespace

void NumberLimits::narrow(const NumberLimits& other) {
  minimum = std::max(minimum, other.minimum);
  maximum = std::min(maximum, other.maximum);
  exclusive_minimum = std::max(exclusive_minimum, other.exclusive_minimum);
  exclusive_maximum = std::min(exclusive_maximum, other.exclusive_maximum);
  if (other.multiple_of == 0) return;
  const auto common = std::lcm<std::uint64_t>(std::max(multiple_of, 1U), other.multiple_of);
  if (common > kMaxMultiple) fail_input("'multipleOf' is above the limit of {}", kMaxMultiple);
  multiple_of = common;
}

bool NumberLimits::contains(Number value) const {
  return value >= minimum && value <= maximum && value > exclusive_minimum &&
         value < exclusive_maximum && (multiple_of == 0 || std::fmod(value, multiple_of) == 0);
}

Automaton compile_numbers(const NumberLimits& limits, Budget& budget) {
  if (limits == NumberLimits()) {
    return compile_pattern(fmt::format(R"(^-?(0|[1-9]\d{{0,{}}})(\.\d{{1,{}}})?([eE][+-]?\d\d?)?$)",
                                       kMaxDigits - 1, kMaxDigits),
                           budget);
  }
  if (limits.multiple_of == 0) {
    return between(first_double(limits.minimum, limits.exclusive_minimum),
                   -first_double(-limits.maximum, -limits.exclusive_maximum), true, budget);
  }
  Automaton integers =
      between(first_integer(limits.minimum, limits.exclusive_minimum),
              -first_integer(-limits.maximum, -limits.exclusive_maximum), false, budget);
  if (limits.multiple_of == 1) return integers;
  return integers.intersect(multiples(limits.multiple_of, budget), budget);
}

}  // namespace graft::grammar
