#include <algorithm>
#include <vector>

#include "jinja/access.h"
#include "jinja/builtins.h"
#include "jinja/numbers.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

Values items_of(const Call& call) {
  const Values items = iterate(call.sandbox, call.self);
  call.sandbox.spend(items.size());
  return items;
}

Value generator(const Call& call, Values items) {
  mark_partly_read(call.self);
  return Value::object(call.sandbox.make(Generator{items}));
}

template <class Convert>
std::span<Value> converted(Sandbox& sandbox, Values items, const Convert& convert) {
  const std::span<Value> results = sandbox.allocate<Value>(items.size());
  std::transform(items.begin(), items.end(), results.begin(), convert);
  return results;
}

// Takes the text up to the next `separator`, and empties `text` after its last part.
std::string_view take_part(std::optional<std::string_view>& text, char separator) {
  const std::string_view part = text->substr(0, text->find(separator));
  text = part.size() < text->size() ? std::optional(text->substr(part.size() + 1)) : std::nullopt;
  return part;
}

// Follows a path such as "function.name" or "0".
Value follow(Sandbox& sandbox, Value item, const Argument& path, const Argument& fallback = {}) {
  const auto step = [&](Value key) {
    item = get_item(sandbox, item, key);
    if (item.is(Kind::Undefined) && is_given(fallback)) item = *fallback;
  };
  if (is_given(path) && !path->is(Kind::String)) step(*path);
  if (!path || !path->is(Kind::String)) return item;
  sandbox.spend(path->text().size());
  for (std::optional rest = path->text(); rest;) {
    const std::string_view part = take_part(rest, '.');
    const bool is_index = part.find_first_not_of("0123456789") == std::string_view::npos;
    step((is_index ? parse_integer(part, 10) : std::nullopt).value_or(Value::string(part)));
  }
  return item;
}

Value folded(Sandbox& sandbox, Value key, const Argument& case_sensitive) {
  if (is_true(case_sensitive) || !key.is(Kind::String)) return key;
  return sandbox.copy(to_lower(key.text()));
}

template <class KeyOf>
Value sorted(Sandbox& sandbox, Values items, bool descending, const KeyOf& key_of) {
  const Values keys = converted(sandbox, items, key_of);
  std::vector<std::size_t> order(items.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = i;
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    sandbox.spend(1);
    return compare(sandbox, descending ? Operator::Greater : Operator::Less, keys[a], keys[b]);
  });
  const std::span<Value> result = sandbox.allocate<Value>(items.size());
  for (std::size_t i = 0; i < order.size(); ++i) result[i] = items[order[i]];
  return Value::sequence(Kind::List, result);
}

Values pairs_of(const Call& call) {
  if (!call.self.is(Kind::Dict)) call.self.mismatch("a dict");
  return find_method(Kind::Dict, "items")->run({call.sandbox, call.name, call.self}).items();
}

Value size(const Call& call) { return Value::natural(length(call.sandbox, call.only_self())); }

Value list(const Call& call) {
  return Value::sequence(Kind::List, iterate(call.sandbox, call.only_self()));
}

Value items(const Call& call) {
  return generator(call, call.only_self().is(Kind::Undefined) ? Values() : pairs_of(call));
}

Value first(const Call& call) {
  const Values all = iterate(call.sandbox, call.only_self());
  if (all.empty()) return {};
  if (call.self.is(Kind::Generator)) call.self.as<Generator>().rest = all.subspan(1);
  return all.front();
}

Value last(const Call& call) {
  if (call.self.is(Kind::Generator)) call.self.mismatch("a list");
  if (call.self.is(Kind::String))
    return get_item(call.sandbox, call.only_self(), Value::integer(-1));
  const Values all = iterate(call.sandbox, call.only_self());
  return all.empty() ? Value() : all.back();
}

Value reverse(const Call& call) {
  const auto backwards = [&](Value value) {
    return get_slice(call.sandbox, value, Value::none(), Value::none(), Value::integer(-1));
  };
  if (call.self.is(Kind::String)) return backwards(call.only_self());
  const Value reversed = backwards(list(call));
  return call.self.is(Kind::Generator) ? reversed : generator(call, reversed.items());
}

Value join(const Call& call) {
  const auto arguments = call.bind({"d", "attribute"});
  const Values texts = converted(call.sandbox, items_of(call), [&](Value item) {
    return to_string(call.sandbox, follow(call.sandbox, item, arguments[1]));
  });
  return join_text(call.sandbox, texts,
                   to_string(call.sandbox, arguments[0].value_or(Value())).text());
}

Value sum(const Call& call) {
  const auto [path, start] = call.bind({"attribute", "start"});
  Value total = start.value_or(Value::integer(0));
  for (const Value& item : items_of(call)) {
    total = combine(call.sandbox, Operator::Add, total, follow(call.sandbox, item, path));
    // Its last digits depend on the version of Python.
    if (total.is(Kind::Float)) fail_input("`sum` of floats is not supported");
  }
  return total;
}

template <Operator Beats>
Value extreme(const Call& call) {
  const auto [case_sensitive, path] = call.bind({"case_sensitive", "attribute"});
  Value best;
  Argument best_key;
  for (const Value& item : items_of(call)) {
    const Value key = folded(call.sandbox, follow(call.sandbox, item, path), case_sensitive);
    if (best_key && !compare(call.sandbox, Beats, key, *best_key)) continue;
    best = item;
    best_key = key;
  }
  return best;
}

Value sort(const Call& call) {
  const auto arguments = call.bind({"reverse", "case_sensitive", "attribute"});
  std::vector<Argument> paths;
  if (const Argument& given = arguments[2]; given && given->is(Kind::String)) {
    call.sandbox.spend(given->text().size());
    for (std::optional rest = given->text(); rest;)
      paths.emplace_back(Value::string(take_part(rest, ',')));
  } else {
    paths.push_back(given);
  }
  return sorted(call.sandbox, items_of(call), is_true(arguments[0]), [&](Value item) {
    const std::span<Value> key = call.sandbox.allocate<Value>(paths.size());
    for (std::size_t i = 0; i < key.size(); ++i) {
      key[i] = folded(call.sandbox, follow(call.sandbox, item, paths[i]), arguments[1]);
    }
    return Value::sequence(Kind::List, key);
  });
}

Value dictsort(const Call& call) {
  const auto arguments = call.bind({"case_sensitive", "by", "reverse"});
  const std::string_view by = arguments[1] ? arguments[1]->as_string() : "key";
  if (by != "key" && by != "value") fail_input("`dictsort` sorts by `key` or by `value`");
  return sorted(call.sandbox, pairs_of(call), is_true(arguments[2]), [&](Value pair) {
    return folded(call.sandbox, pair.items()[by == "key" ? 0 : 1], arguments[0]);
  });
}

Value unique(const Call& call) {
  const auto [case_sensitive, path] = call.bind({"case_sensitive", "attribute"});
  std::vector<Value> keys;
  std::vector<Value> kept;
  for (const Value& item : items_of(call)) {
    const Value key = folded(call.sandbox, follow(call.sandbox, item, path), case_sensitive);
    require_hashable(key);
    if (compare(call.sandbox, Operator::In, key, Value::sequence(Kind::List, keys))) continue;
    keys.push_back(key);
    kept.push_back(item);
  }
  return generator(call, call.sandbox.copy(Kind::List, kept).items());
}

Value map(const Call& call) {
  if (!call.self.truthy()) return generator(call, {});
  if (call.positional.empty()) {
    const auto arguments = call.bind({"attribute", "default"}, 1);
    return generator(call, converted(call.sandbox, items_of(call), [&](Value item) {
                       return follow(call.sandbox, item, arguments[0], arguments[1]);
                     }));
  }
  const std::string_view name = call.positional[0].as_string();
  const Builtin* filter = find_filter(name);
  return generator(call, converted(call.sandbox, items_of(call), [&](Value item) {
                     return invoke(
                         filter, "filter",
                         {call.sandbox, name, item, call.positional.subspan(1), call.keywords});
                   }));
}

template <bool Keep, bool ByAttribute>
Value select(const Call& call) {
  if (!call.self.truthy()) return generator(call, {});
  if (ByAttribute && call.positional.empty()) fail_input("`{}` needs an attribute", call.name);
  const Argument path = ByAttribute ? Argument(call.positional[0]) : std::nullopt;
  const Values test_call = call.positional.subspan(ByAttribute ? 1 : 0);
  const std::string_view name = test_call.empty() ? "" : test_call[0].as_string();
  const Builtin* test = find_test(name);
  std::vector<Value> kept;
  for (const Value& item : items_of(call)) {
    Value verdict = follow(call.sandbox, item, path);
    if (!test_call.empty()) {
      verdict =
          invoke(test, "test", {call.sandbox, name, verdict, test_call.subspan(1), call.keywords});
    }
    if (verdict.truthy() == Keep) kept.push_back(item);
  }
  return generator(call, call.sandbox.copy(Kind::List, kept).items());
}

constexpr Builtin kFilters[] = {
    {"count", size},
    {"dictsort", dictsort},
    {"first", first},
    {"items", items},
    {"join", join},
    {"last", last},
    {"length", size},
    {"list", list},
    {"map", map},
    {"max", extreme<Operator::Greater>},
    {"min", extreme<Operator::Less>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Builtins sequence_filters() { return kFilters; }

}  // namespace graft::jinja
