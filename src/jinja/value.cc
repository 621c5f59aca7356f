#include "jinja/value.h"

#include <array>
#include <limits>

#include "platform/error.h"

namespace graft::jinja {

static_assert(std::numeric_limits<long double>::digits >= 64);

Value Value::natural(std::uint64_t value) {
  Value result = integer(static_cast<std::int64_t>(value));
  result.flag_ = result.data_.integer < 0;
  return result;
}

long double Value::as_number() const {
  if (is(Kind::Float)) return data_.real;
  if (!is_integral()) mismatch("a number");
  if (flag_) return static_cast<std::uint64_t>(data_.integer);
  return data_.integer;
}

bool Value::truthy() const {
  if (is_integral()) return data_.integer != 0;
  if (is(Kind::String) || has_items() || is(Kind::Dict)) return size_ != 0;
  if (is(Kind::Float)) return data_.real != 0;
  return !is(Kind::Undefined) && !is(Kind::None);
}

std::string_view Value::type_name() const {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"Undefined", "NoneType", "bool", "int", "float", "str", "list", "tuple", "range",
       "dict_keys", "dict_values", "dict_items", "dict", "generator", "Namespace", "LoopContext",
       "Macro", "function", "method"});
  return kNames[static_cast<std::size_t>(kind_)];
}

bool Value::is_same_object(const Value& other) const {
  if (kind_ != other.kind_ || kind_ < Kind::List) return false;
  if (kind_ <= Kind::Dict) return size_ == other.size_ && data_.items == other.data_.items;
  if (is(Kind::Function)) return data_.function == other.data_.function;
  return data_.object == other.data_.object;
}

void Value::mismatch(std::string_view wanted) const {
  constexpr std::size_t kMaxQuoted = 100;
  if (is(Kind::Undefined) && size_ != 0 && size_ <= kMaxQuoted) {
    fail_input("`{}` is undefined, where {} is needed", text(), wanted);
  }
  fail_input("expected {}, found {}", wanted, is_huge() ? "a larger one" : type_name());
}

}  // namespace graft::jinja
