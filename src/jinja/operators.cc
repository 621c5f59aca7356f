#include "jinja/operators.h"

#include <algorithm>
#include <compare>
#include <cstdint>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "jinja/formatting.h"
#include "jinja/loop.h"
#include "jinja/numbers.h"
#include "jinja/printing.h"
#include "jinja/sandbox.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

[[noreturn]] void refuse_pair(std::string_view verb, Value left, Value right) {
  for (const Value& operand : {left, right}) {
    if (operand.is(Kind::Undefined)) operand.mismatch(fmt::format("a value to {}", verb));
  }
  fail_input("cannot {} {} and {}", verb, left.type_name(), right.type_name());
}

bool is_list_or_tuple(Value value) { return value.is(Kind::List) || value.is(Kind::Tuple); }

Value add(Sandbox& sandbox, Value left, Value right) {
  if (left.is(Kind::String) && right.is(Kind::String)) {
    const bool markup = left.is_markup() || right.is_markup();
    if (markup) {
      left = escape_html(sandbox, left);
      right = escape_html(sandbox, right);
    }
    return Value::string(sandbox.concatenate(left.text(), right.text()), markup);
  }
  if (!is_list_or_tuple(left) || left.kind() != right.kind()) refuse_pair("add", left, right);
  return Value::sequence(left.kind(), sandbox.concatenate(left.items(), right.items()));
}

template <class T>
std::span<T> repeated(Sandbox& sandbox, std::span<const T> items, std::int64_t times) {
  // Any count that this cuts is beyond the memory limit too.
  const auto count = static_cast<std::size_t>(std::clamp<std::int64_t>(times, 0, INT32_MAX));
  const std::span<T> result = sandbox.allocate<T>(items.size() * count);
  for (std::size_t at = 0; at < result.size(); at += items.size()) {
    std::copy(items.begin(), items.end(), result.data() + at);
  }
  return result;
}

Value repeat(Sandbox& sandbox, Value what, Value times) {
  if (what.is_integral()) std::swap(what, times);
  if (!times.is_integral() || !(what.is(Kind::String) || is_list_or_tuple(what))) {
    refuse_pair("multiply", what, times);
  }
  if (!what.is(Kind::String)) {
    return Value::sequence(what.kind(), repeated(sandbox, what.items(), times.as_integer()));
  }
  const std::span<char> text = repeated<char>(sandbox, what.text(), times.as_integer());
  sandbox.check_text_size(text.size());
  return Value::string({text.data(), text.size()}, what.is_markup());
}

std::partial_ordering order(Sandbox& sandbox, Value left, Value right) {
  if (left.is_number() && right.is_number()) return left.as_number() <=> right.as_number();
  if (left.is(Kind::String) && right.is(Kind::String)) {
    sandbox.spend_on_text(std::min(left.text().size(), right.text().size()));
    return left.text() <=> right.text();  // UTF-8 sorts as its code points do.
  }
  if (!is_list_or_tuple(left) || left.kind() != right.kind()) refuse_pair("compare", left, right);
  const Sandbox::Level level(sandbox);
  const Values first = left.items();
  const Values second = right.items();
  for (std::size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (!equal(sandbox, first[i], second[i])) return order(sandbox, first[i], second[i]);
  }
  return first.size() <=> second.size();
}

bool contains(Sandbox& sandbox, Value container, Value item) {
  if (container.is(Kind::String)) {
    sandbox.spend_on_text(container.text().size());
    return find_text(container.text(), item.as_string()) != std::string_view::npos;
  }
  if (container.is(Kind::Dict)) {
    require_hashable(item);
    return find_entry(sandbox, container.items(), item) != nullptr;
  }
  const Values items = iterate(sandbox, container);
  const bool found = std::any_of(items.begin(), items.end(),
                                 [&](Value other) { return equal(sandbox, other, item); });
  if (found) mark_partly_read(container);
  return found;
}

bool equal_containers(Sandbox& sandbox, Value left, Value right) {
  const Sandbox::Level level(sandbox);
  const Values first = left.items();
  const Values second = right.items();
  if (first.size() != second.size()) return false;
  if (left.is_indexed()) {
    return std::equal(first.begin(), first.end(), second.begin(),
                      [&](Value a, Value b) { return equal(sandbox, a, b); });
  }
  if (!left.is(Kind::Dict)) fail_input("comparing {} is not supported", left.type_name());
  for (std::size_t i = 0; i < first.size(); i += 2) {
    const Value* other = find_entry(sandbox, second, first[i]);
    if (other == nullptr || !equal(sandbox, first[i + 1], *other)) return false;
  }
  return true;
}

Values characters(Sandbox& sandbox, std::string_view text) {
  const std::span<Value> items = sandbox.allocate<Value>(count_characters(text));
  for (Value& item : items) {
    item = Value::string(text.substr(0, utf8::character_at(text, 0).size));
    text.remove_prefix(item.text().size());
  }
  return items;
}

}  // namespace

Value combine(Sandbox& sandbox, Operator operation, Value left, Value right) {
  if (operation == Operator::Concatenate) {
    return Value::string(
        sandbox.concatenate(to_string(sandbox, left).text(), to_string(sandbox, right).text()));
  }
  if (left.is_number() && right.is_number()) return calculate(operation, left, right);
  if (operation == Operator::Add) return add(sandbox, left, right);
  if (operation == Operator::Multiply) return repeat(sandbox, left, right);
  if (operation == Operator::Remainder && left.is(Kind::String)) {
    return format_percent(sandbox, left, right);
  }
  refuse_pair("calculate with", left, right);
}

bool compare(Sandbox& sandbox, Operator relation, Value left, Value right) {
  switch (relation) {
    case Operator::Equal:
      return equal(sandbox, left, right);
    case Operator::NotEqual:
      return !equal(sandbox, left, right);
    case Operator::In:
      return contains(sandbox, right, left);
    case Operator::NotIn:
      return !contains(sandbox, right, left);
    case Operator::Less:
      return std::is_lt(order(sandbox, left, right));
    case Operator::LessOrEqual:
      return std::is_lteq(order(sandbox, left, right));
    case Operator::Greater:
      return std::is_gt(order(sandbox, left, right));
    default:
      return std::is_gteq(order(sandbox, left, right));
  }
}

bool equal(Sandbox& sandbox, Value left, Value right) {
  sandbox.spend(1);
  if (left.is(Kind::String) && right.is(Kind::String)) {
    if (left.text().size() != right.text().size()) return false;
    sandbox.spend_on_text(left.text().size());
    return left.text() == right.text();
  }
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::None) || left.is(Kind::Undefined) || left.is_same_object(right)) return true;
  return (left.has_items() || left.is(Kind::Dict)) && equal_containers(sandbox, left, right);
}

std::size_t length(Sandbox& sandbox, Value value) {
  if (value.has_items()) return value.items().size();
  if (value.is(Kind::Dict)) return value.items().size() / 2;
  if (value.is(Kind::Undefined)) return 0;
  if (value.is(Kind::Loop)) return value.as<Loop>().length();
  if (!value.is(Kind::String)) value.mismatch("something with a length");
  sandbox.spend_on_text(value.text().size());
  return count_characters(value.text());
}

Values iterate(Sandbox& sandbox, Value value) {
  if (value.has_items()) return value.items();
  if (value.is(Kind::Undefined)) return {};
  if (value.is(Kind::String)) return characters(sandbox, value.text());
  if (value.is(Kind::Dict)) {
    const std::span<Value> keys = sandbox.allocate<Value>(value.items().size() / 2);
    for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = value.items()[2 * i];
    return keys;
  }
  if (!value.is(Kind::Generator)) value.mismatch("something to loop over");
  auto& generator = value.as<Generator>();
  if (generator.partly_read) {
    fail_input("reading the rest of a generator is not supported; add `| list` where it is made");
  }
  return std::exchange(generator.rest, {});
}

void mark_partly_read(Value value) {
  if (value.is(Kind::Generator)) value.as<Generator>().partly_read = true;
}

const Value* find_entry(Sandbox& sandbox, Values entries, Value key) {
  for (std::size_t i = 0; i < entries.size(); i += 2) {
    if (equal(sandbox, entries[i], key)) return &entries[i + 1];
  }
  return nullptr;
}

Value make_dict(Sandbox& sandbox, Values entries) {
  const std::span<Value> distinct = sandbox.allocate<Value>(entries.size());
  std::size_t size = 0;
  for (std::size_t i = 0; i < entries.size(); i += 2) {
    require_hashable(entries[i]);
    if (const Value* known = find_entry(sandbox, distinct.first(size), entries[i])) {
      distinct[known - distinct.data()] = entries[i + 1];
    } else {
      distinct[size++] = entries[i];
      distinct[size++] = entries[i + 1];
    }
  }
  return Value::sequence(Kind::Dict, distinct.first(size));
}

void require_hashable(Value key) {
  if (key.is(Kind::List) || key.is(Kind::Dict)) fail_input("a {} cannot be a key", key.type_name());
}

}  // namespace graft::jinja
