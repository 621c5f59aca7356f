#include "jinja/access.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "jinja/builtins.h"
#include "jinja/loop.h"
#include "jinja/operators.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

// Python's numbers, ranges and macros have attributes that ours lack. They must not read as
// undefined.
void refuse_if_python_has(Value subject, std::string_view name) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  if ((subject.is_number() && among({"real", "imag", "numerator", "denominator"})) ||
      (subject.is(Kind::Function) && name == "fromkeys") ||
      (subject.is(Kind::Range) && among({"start", "stop", "step"})) ||
      (subject.is(Kind::Macro) &&
       among({"name", "arguments", "catch_kwargs", "catch_varargs", "caller"}))) {
    fail_input("the attribute `{}` of {} is not supported", name, subject.type_name());
  }
}

struct Stride {
  std::int64_t first;
  std::int64_t step;
  std::size_t count;
};

Stride stride_of(std::int64_t size, Value start, Value stop, Value step_value) {
  const std::int64_t step =
      step_value.is(Kind::None) ? 1 : std::clamp(step_value.as_integer(), -size - 1, size + 1);
  if (step == 0) fail_input("the step of a slice cannot be zero");
  const std::int64_t low = step > 0 ? 0 : -1;
  const std::int64_t high = low + size;
  const auto bound = [&](Value given, std::int64_t absent) {
    if (given.is(Kind::None)) return absent;
    const std::int64_t index = given.as_integer();
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const std::int64_t first = bound(start, step > 0 ? low : high);
  const std::int64_t end = bound(stop, step > 0 ? high : low);
  const std::int64_t count = (end - first + step + (step > 0 ? -1 : 1)) / step;
  return {first, step, static_cast<std::size_t>(std::max<std::int64_t>(count, 0))};
}

Values pick(Sandbox& sandbox, Values items, Stride stride) {
  if (stride.step == 1) return items.subspan(stride.first, stride.count);
  const std::span<Value> picked = sandbox.allocate<Value>(stride.count);
  for (std::int64_t i = 0; i < std::ssize(picked); ++i) {
    picked[i] = items[stride.first + i * stride.step];
  }
  return picked;
}

Value substring(Value subject, std::size_t first, std::size_t count) {
  const std::string_view tail = subject.text().substr(character_offset(subject.text(), first));
  return Value::string(tail.substr(0, character_offset(tail, count)), subject.is_markup());
}

}  // namespace

Value get_attribute(Sandbox& sandbox, Value subject, std::string_view name) {
  if (subject.is(Kind::Undefined)) subject.mismatch(fmt::format("a value with `{:.40}`", name));
  if (const Builtin* method = find_method(subject.kind(), name)) {
    if (is_mutating(*method)) return Value::undefined(name);
    return Value::object(sandbox.make(BoundMethod{subject, method}));
  }
  if (subject.is(Kind::Loop)) return subject.as<Loop>().attribute(name);
  if (subject.is(Kind::Dict) || subject.is(Kind::Namespace)) {
    const Values entries =
        subject.is(Kind::Dict) ? subject.items() : subject.as<Namespace>().entries;
    if (const Value* found = find_entry(sandbox, entries, Value::string(name))) return *found;
  }
  refuse_if_python_has(subject, name);
  return Value::undefined(name);
}

Value get_item(Sandbox& sandbox, Value subject, Value key) {
  if (subject.is(Kind::Dict)) {
    if (const Value* found = find_entry(sandbox, subject.items(), key)) return *found;
  }
  if (key.is(Kind::String)) return get_attribute(sandbox, subject, key.text());
  if (subject.is(Kind::Undefined)) subject.mismatch("a value to index");
  if (!key.is_integral() || !(subject.is_indexed() || subject.is(Kind::String))) return {};
  const auto size = static_cast<std::int64_t>(length(sandbox, subject));
  const std::int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return subject.is_indexed() ? subject.items()[index] : substring(subject, index, 1);
}

Value get_slice(Sandbox& sandbox, Value subject, Value start, Value stop, Value step) {
  if (!subject.is_indexed() && !subject.is(Kind::String)) subject.mismatch("a list or a string");
  const Stride stride =
      stride_of(static_cast<std::int64_t>(length(sandbox, subject)), start, stop, step);
  if (subject.is_indexed()) {
    return Value::sequence(subject.kind(), pick(sandbox, subject.items(), stride));
  }
  if (stride.step == 1) return substring(subject, stride.first, stride.count);
  std::string text;
  for (const Value& character : pick(sandbox, iterate(sandbox, subject), stride)) {
    text += character.text();
  }
  return sandbox.copy(text, subject.is_markup());
}

void check_namespace_name(std::string_view name) {
  if (name.starts_with('_')) fail_input("the name `{}` in a namespace cannot begin with `_`", name);
}

void set_attribute(Sandbox& sandbox, Value subject, std::string_view name, Value value) {
  if (!subject.is(Kind::Namespace)) subject.mismatch("a namespace to assign to");
  check_namespace_name(name);
  std::span<Value>& entries = subject.as<Namespace>().entries;
  if (const Value* known = find_entry(sandbox, entries, Value::string(name))) {
    entries[known - entries.data()] = value;
    return;
  }
  const std::span<Value> grown = sandbox.allocate<Value>(entries.size() + 2);
  std::copy(entries.begin(), entries.end(), grown.begin());
  grown[entries.size()] = Value::string(name);
  grown.back() = value;
  entries = grown;
}

}  // namespace graft::jinja
