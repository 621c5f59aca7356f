#include "grammar/grammar.h"

#include <string>
#include <utility>

#include "base/utf8.h"
#include "grammar/json_rules.h"
#include "grammar/matcher.h"
#include "grammar/rules.h"
#include "grammar/schema_rules.h"
#include "platform/error.h"

namespace graft {

using grammar::Rule;
using grammar::Rules;

struct Grammar::Node {
  /// Keeps alive the rules that ours refer to.
  std::vector<Grammar> parts;
  Rules rules;
  const Rule* root = nullptr;
};

template <class Build>
Grammar Grammar::make(std::vector<Grammar> parts, const Build& build) {
  const auto node = std::make_shared<Node>();
  std::vector<const Rule*> roots;
  roots.reserve(parts.size());
  for (const Grammar& part : parts) roots.push_back(&part.root());
  node->parts = std::move(parts);
  node->root = build(node->rules, roots);
  node->rules.finish();
  Grammar result;
  result.node_ = node;
  return result;
}

const Rule& Grammar::root() const {
  ensure(node_ != nullptr, "a grammar that has been given its texts");
  return *node_->root;
}

Grammar Grammar::json_schema(const Json& schema) {
  Grammar result = make({}, [&](Rules& rules, const auto& /*roots*/) {
    return grammar::add_schema_rules(schema, rules);
  });
  if (!result.root().is_possible) fail_input("no value that can be written satisfies the schema");
  return result;
}

Grammar Grammar::json_object() {
  return make({}, [](Rules& rules, const auto& /*roots*/) {
    grammar::Budget budget;
    grammar::JsonRules json(rules, budget);
    return json.object({}, json.any_value());
  });
}

Grammar Grammar::literal(std::string_view text) {
  if (!utf8::is_valid(text)) fail_input("a grammar's text must be UTF-8");
  return make(
      {}, [&](Rules& rules, const auto& /*roots*/) { return rules.literal(std::string(text)); });
}

Grammar Grammar::text_through(std::string_view end) {
  if (!utf8::is_valid(end)) fail_input("a grammar's text must be UTF-8");
  return make({}, [&](Rules& rules, const auto& /*roots*/) {
    grammar::Budget budget;
    return rules.terminal(
        {std::make_shared<grammar::Automaton>(grammar::Automaton::through(end, budget))});
  });
}

Grammar Grammar::text_without(const std::vector<std::string>& parts) {
  return make({}, [&](Rules& rules, const auto& /*roots*/) {
    grammar::Budget budget;
    return rules.terminal(
        {std::make_shared<grammar::Automaton>(grammar::Automaton::without(parts, budget))});
  });
}

Grammar Grammar::sequence(std::vector<Grammar> parts) {
  return make(std::move(parts),
              [](Rules& rules, const auto& roots) { return rules.sequence(roots); });
}

Grammar Grammar::choice(std::vector<Grammar> options) {
  return make(std::move(options),
              [](Rules& rules, const auto& roots) { return rules.choice(roots); });
}

Grammar Grammar::repeat(const Grammar& part, int min, std::optional<int> max) {
  ensure(min >= 0 && min <= max.value_or(min), "a repeat's counts to be in order");
  return make({part}, [&](Rules& rules, const auto& roots) {
    return rules.repeat(roots[0], min, max ? *max : grammar::kUnbounded);
  });
}

bool Grammar::matches(std::string_view text) const {
  grammar::Matcher matcher(root());
  // A byte at a time, since the budget is for one call.
  for (const char& byte : text) matcher.advance({&byte, 1});
  return matcher.is_complete(matcher.current());
}

}  // namespace graft
