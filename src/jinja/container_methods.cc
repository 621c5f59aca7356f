#include <algorithm>

#include "jinja/builtins.h"
#include "jinja/loop.h"
#include "jinja/operators.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

Value mutate(const Call& call) {
  fail_input("a template may not change a {} with `{}`; use a namespace", call.self.type_name(),
             call.name);
}

Value copy(const Call& call) {
  return call.sandbox.copy(call.self.kind(), call.only_self().items());
}

Value get(const Call& call) {
  const auto [key, fallback] = call.bind({"key", "default"}, 1);
  require_hashable(*key);
  const Value* found = find_entry(call.sandbox, call.self.items(), *key);
  return found != nullptr ? *found : fallback.value_or(Value::none());
}

template <Kind View>
Value view(const Call& call) {
  const Values entries = call.only_self().items();
  const std::span<Value> items = call.sandbox.allocate<Value>(entries.size() / 2);
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Values pair = entries.subspan(2 * i, 2);
    items[i] =
        View == Kind::Items ? Value::sequence(Kind::Tuple, pair) : pair[View == Kind::Keys ? 0 : 1];
  }
  return Value::sequence(View, items);
}

Value count(const Call& call) {
  const Value wanted = call.only_argument("value");
  const Values items = call.self.items();
  return Value::integer(std::count_if(
      items.begin(), items.end(), [&](Value item) { return equal(call.sandbox, item, wanted); }));
}

Value index(const Call& call) {
  const Value wanted = call.only_argument("value");
  for (std::size_t i = 0; i < call.self.items().size(); ++i) {
    if (equal(call.sandbox, call.self.items()[i], wanted)) return Value::natural(i);
  }
  fail_input("`index` does not find the value in the {}", call.self.type_name());
}

Value cycle(const Call& call) { return call.self.as<Loop>().cycle(call.positional); }

Value changed(const Call& call) {
  return Value::boolean(call.self.as<Loop>().changed(call.sandbox, call.positional));
}

constexpr Builtin kDictMethods[] = {{"get", get},
                                    {"items", view<Kind::Items>},
                                    {"keys", view<Kind::Keys>},
                                    {"copy", copy},
                                    {"values", view<Kind::Values>},
                                    {"fromkeys"},
                                    {"clear", mutate},
                                    {"pop", mutate},
                                    {"popitem", mutate},
                                    {"setdefault", mutate},
                                    {"update", mutate}};

constexpr Builtin kListMethods[] = {{"count", count},    {"index", index},  {"copy", copy},
                                    {"append", mutate},  {"clear", mutate}, {"extend", mutate},
                                    {"insert", mutate},  {"pop", mutate},   {"remove", mutate},
                                    {"reverse", mutate}, {"sort", mutate}};

constexpr Builtin kTupleMethods[] = {{"count", count}, {"index", index}};
constexpr Builtin kLoopMethods[] = {{"cycle", cycle}, {"changed", changed}};

}  // namespace

Builtins container_methods(Kind kind) {
  if (kind == Kind::Dict) return kDictMethods;
  if (kind == Kind::List) return kListMethods;
  if (kind == Kind::Tuple || kind == Kind::Range) return kTupleMethods;
  if (kind == Kind::Loop) return kLoopMethods;
  return {};
}

bool is_mutating(const Builtin& method) { return method.run == mutate; }

}  // namespace graft::jinja
