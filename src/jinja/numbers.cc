#include "jinja/numbers.h"

#include <charconv>
#include <cmath>
#include <cstdint>
#include <utility>

#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

[[noreturn]] void refuse_overflow() { fail_input("integers beyond 64 bits are not supported"); }

std::int64_t multiply(std::int64_t left, std::int64_t right) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) refuse_overflow();
  return product;
}

std::int64_t power(std::int64_t base, std::int64_t exponent) {
  std::int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = multiply(result, base);
    if (exponent > 1) base = multiply(base, base);
  }
  return result;
}

std::int64_t calculate_integers(Operator operation, std::int64_t left, std::int64_t right) {
  if (operation == Operator::Multiply) return multiply(left, right);
  if (operation == Operator::Power) return power(left, right);
  if (operation == Operator::Add || operation == Operator::Subtract) {
    std::int64_t result = 0;
    if (operation == Operator::Add ? __builtin_add_overflow(left, right, &result)
                                   : __builtin_sub_overflow(left, right, &result)) {
      refuse_overflow();
    }
    return result;
  }
  if (right == -1) return operation == Operator::Remainder ? 0 : multiply(left, right);
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  if (operation == Operator::Remainder) return left % right + (rounded_up ? right : 0);
  return left / right - (rounded_up ? 1 : 0);
}

double calculate_floats(Operator operation, double left, double right) {
  if (operation == Operator::Add) return left + right;
  if (operation == Operator::Subtract) return left - right;
  if (operation == Operator::Multiply) return left * right;
  if (operation == Operator::Divide) return left / right;
  if (operation == Operator::Power) {
    const double result = std::pow(left, right);
    if (std::isnan(result)) fail_input("{} ** {}: complex numbers are not supported", left, right);
    if (std::isinf(result)) fail_input("{} ** {} is beyond the range of a float", left, right);
    return result;
  }
  const double remainder = std::fmod(left, right);
  const bool rounded_up = remainder != 0 && (remainder < 0) != (right < 0);
  if (operation == Operator::Remainder) {
    return std::copysign(remainder + (rounded_up ? right : 0), right);
  }
  // The quotient is whole but for rounding. Python takes the nearest whole number, and a tie down.
  const double quotient = (left - remainder) / right - (rounded_up ? 1 : 0);
  const double below = std::floor(quotient);
  return std::copysign(quotient - below > 0.5 ? below + 1 : below, left / right);
}

struct Digits {
  bool negative = false;
  /// In lower case, and without the underscores that stand between two digits.
  std::string text;
};

Digits digits_of(std::string_view text, std::string_view alphabet) {
  text = strip(text);
  Digits digits{text.starts_with('-')};
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  const std::string lower = to_lower(text);
  const auto is_digit = [&](std::size_t at) {
    return at < lower.size() && alphabet.find(lower[at]) != std::string_view::npos;
  };
  for (std::size_t at = 0; at < lower.size(); ++at) {
    if (lower[at] != '_' || !is_digit(at - 1) || !is_digit(at + 1)) digits.text += lower[at];
  }
  return digits;
}

}  // namespace

Value calculate(Operator operation, Value left, Value right) {
  const bool divides = operation == Operator::Divide || operation == Operator::FloorDivide ||
                       operation == Operator::Remainder;
  if (divides && right.as_number() == 0) fail_input("division by zero");
  if (left.is_integral() && right.is_integral() && operation != Operator::Divide &&
      (operation != Operator::Power || right.as_integer() >= 0)) {
    return Value::integer(calculate_integers(operation, left.as_integer(), right.as_integer()));
  }
  return Value::real(calculate_floats(operation, left.as_double(), right.as_double()));
}

Value truncate(double number) {
  if (!(std::abs(number) < 0x1p63)) refuse_overflow();
  return Value::integer(static_cast<std::int64_t>(number));
}

std::optional<Value> parse_integer(std::string_view text, int base) {
  auto [negative, digits] = digits_of(text, "0123456789abcdefghijklmnopqrstuvwxyz");
  for (const auto& [prefix, meant] : {std::pair{"0x", 16}, {"0o", 8}, {"0b", 2}}) {
    if (digits.starts_with(prefix) && (base == 0 || base == meant)) {
      digits.erase(0, 2);
      base = meant;
      break;
    }
  }
  if (base == 0) base = 10;
  if (base < 2 || base > 36 || digits.starts_with('-')) return std::nullopt;
  if (negative) digits.insert(0, "-");
  std::int64_t number = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, number, base);
  if (error != std::errc() || end != last) return std::nullopt;
  return Value::integer(number);
}

std::optional<Value> parse_float(std::string_view text) {
  const auto [negative, digits] = digits_of(text, "0123456789");
  if (digits.starts_with('-') || digits.ends_with(')')) return std::nullopt;
  double number = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, number);
  if (error == std::errc::invalid_argument || end != last) return std::nullopt;
  if (error != std::errc()) fail_input("the number {:.40} is beyond the range of a float", digits);
  return Value::real(negative ? -number : number);
}

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  // fmt picks the same digits as Python, and changes to an exponent at the same sizes.
  std::string text = fmt::format("{}", number);
  if (text.find_first_of(".ei") == std::string::npos) text += ".0";
  return text;
}

}  // namespace graft::jinja
