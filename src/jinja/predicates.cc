// What Jinja calls tests: the words after `is`.

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

template <Kind... Kinds>
Value is_kind(const Call& call) {
  const Kind kind = call.only_self().kind();
  return Value::boolean(((kind == Kinds) || ...));
}

Value is_defined(const Call& call) { return Value::boolean(!call.only_self().is(Kind::Undefined)); }

Value is_escaped(const Call& call) { return Value::boolean(call.only_self().is_markup()); }

template <bool Wanted>
Value is_bool(const Call& call) {
  return Value::boolean(call.only_self().is(Kind::Bool) && call.self.truthy() == Wanted);
}

template <Operator Relation>
Value is_related(const Call& call) {
  return Value::boolean(compare(call.sandbox, Relation, call.self, call.only_argument("other")));
}

Value has_remainder(const Call& call, Value divisor, int remainder) {
  const Value left = combine(call.sandbox, Operator::Remainder, call.self, divisor);
  return Value::boolean(equal(call.sandbox, left, Value::integer(remainder)));
}

Value is_odd(const Call& call) { return has_remainder(call, Value::integer(2), 1); }
Value is_even(const Call& call) { return has_remainder(call, Value::integer(2), 0); }
Value is_divisible(const Call& call) { return has_remainder(call, call.only_argument("num"), 0); }

Value ask_string(const Call& call, std::string_view method) {
  const Value text = to_string(call.sandbox, call.only_self());
  return find_method(Kind::String, method)->run({call.sandbox, call.name, text});
}

Value is_lower_case(const Call& call) { return ask_string(call, "islower"); }
Value is_upper_case(const Call& call) { return ask_string(call, "isupper"); }

// Whether two equal strings, lists or large numbers are one object is an accident of Python.
Value is_same(const Call& call) {
  const Value self = call.self;
  const Value other = call.only_argument("other");
  if (self.kind() != other.kind() || !equal(call.sandbox, self, other))
    return Value::boolean(false);
  if (self.is(Kind::Dict)) return Value::boolean(self.is_same_object(other));
  const bool is_small = self.is_integral() && self.as_number() >= -5 && self.as_number() <= 256;
  if (self.is(Kind::None) || is_small || self.is(Kind::Namespace)) return Value::boolean(true);
  fail_input("`sameas` is not supported for equal values of type {}; use `==`", self.type_name());
}

constexpr Builtin kTests[] = {
    {"defined", is_defined},
    {"undefined", is_kind<Kind::Undefined>},
    {"none", is_kind<Kind::None>},
    {"boolean", is_kind<Kind::Bool>},
    {"true", is_bool<true>},
    {"false", is_bool<false>},
    {"integer", is_kind<Kind::Int>},
    {"float", is_kind<Kind::Float>},
    {"number", is_kind<Kind::Bool, Kind::Int, Kind::Float>},
    {"string", is_kind<Kind::String>},
    {"mapping", is_kind<Kind::Dict>},
    {"sequence",
     is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Range, Kind::Dict>},
    {"iterable",
     is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Range, Kind::Dict,
             Kind::Keys, Kind::Values, Kind::Items, Kind::Generator, Kind::Loop>},
    {"callable", is_kind<Kind::Undefined, Kind::Loop, Kind::Macro, Kind::Function, Kind::Method>},
    {"escaped", is_escaped},
    {"lower", is_lower_case},
    {"upper", is_upper_case},
    {"odd", is_odd},
    {"even", is_even},
    {"divisibleby", is_divisible},
    {"sameas", is_same},
    {"in", is_related<Operator::In>},
    {"==", is_related<Operator::Equal>},
    {"eq", is_related<Operator::Equal>},
    {"equalto", is_related<Operator::Equal>},
    {"!=", is_related<Operator::NotEqual>},
    {"ne", is_related<Operator::NotEqual>},
    {"<", is_related<Operator::Less>},
    {"lt", is_related<Operator::Less>},
    {"lessthan", is_related<Operator::Less>},
    {"<=", is_related<Operator::LessOrEqual>},
    {"le", is_related<Operator::LessOrEqual>},
    {">", is_related<Operator::Greater>},
    {"gt", is_related<Operator::Greater>},
    {"greaterthan", is_related<Operator::Greater>},
    {">=", is_related<Operator::GreaterOrEqual>},
    {"ge", is_related<Operator::GreaterOrEqual>},
};

}  // namespace

Builtins predicates() { return kTests; }

}  // namespace graft::jinja
