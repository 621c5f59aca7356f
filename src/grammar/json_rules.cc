#include "grammar/json_rules.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/json.h"
#include "grammar/pattern.h"

namespace graft::grammar {
namespace {

// Enough for the usual layouts, and too little for a model to loop in.
constexpr std::string_view kSpace = R"(^( |(\r?\n){1,2}[ \t]{0,48})?$)";
constexpr int kMaxFreeDepth = 32;
constexpr std::size_t kStepsOfPart = 64;

}  // namespace

JsonRules::JsonRules(Rules& rules, Budget& budget)
    : rules_(rules),
      budget_(budget),
      any_text_(std::make_shared<Automaton>(Automaton::any_text())),
      null_(rules.literal("null")),
      boolean_(rules.choice({rules.literal("true"), rules.literal("false")})),
      space_(terminal(compile_pattern(kSpace, budget))),
      quote_(rules.literal("\"")),
      comma_(rules.sequence({rules.literal(","), space_})),
      colon_(rules.sequence({rules.literal(":"), space_})) {}

const Rule* JsonRules::terminal(Automaton automaton, bool is_quoted) {
  return rules_.terminal({std::make_shared<Automaton>(std::move(automaton)), is_quoted});
}

const Rule* JsonRules::number(const NumberLimits& limits) {
  const Rule*& rule = numbers_[limits];
  if (rule == nullptr) rule = terminal(compile_numbers(limits, budget_));
  return rule;
}

const Rule* JsonRules::string(std::shared_ptr<const Automaton> texts, std::uint32_t min,
                              std::uint32_t max) {
  if (!texts) {
    texts = any_text_;
  } else if (min > texts->distance(0)) {
    texts =
        std::make_shared<Automaton>(texts->intersect(Automaton::at_least(min, budget_), budget_));
  }
  return rules_.sequence({quote_, rules_.terminal({std::move(texts), true, min, max})});
}

const Rule* JsonRules::array(std::span<const Rule* const> first_items, const Rule* other_items,
                             std::uint32_t min, std::uint32_t max) {
  budget_.spend(kStepsOfPart * (first_items.size() + 2));
  if (min > max) return rules_.choice();
  // The first item is always spelt out, since it has no comma.
  if (first_items.empty()) first_items = {&other_items, 1};
  const auto spelt = static_cast<std::uint32_t>(std::min<std::size_t>(first_items.size(), max));
  const Rule* nothing = rules_.literal("");
  const Rule* rest =
      rules_.repeat(rules_.sequence({comma_, other_items}), std::max(min, spelt) - spelt,
                    max == kUnbounded ? max : max - spelt);
  for (std::uint32_t i = spelt; i-- > 0;) {
    rest = i == 0 ? rules_.sequence({first_items[i], rest, space_})
                  : rules_.sequence({comma_, first_items[i], rest});
    if (i >= min) rest = rules_.choice({rest, nothing});
  }
  return rules_.sequence({rules_.literal("["), space_, rest, rules_.literal("]")});
}

const Rule* JsonRules::member(const Member& member) {
  budget_.spend(member.name.size());
  return rules_.sequence({rules_.literal(dump_json(member.name).substr(1)), colon_, member.value});
}

const Rule* JsonRules::object(std::span<const Member> members, const Rule* other_values) {
  budget_.spend(kStepsOfPart * (members.size() + 2));
  const Rule* brace = rules_.literal("}");
  const Rule* close = rules_.sequence({space_, brace});
  // Built from the end: `next` is a member that may come next, and all that follows it. It starts
  // after the quote, so that the many states of white space do not each hold every name.
  const Rule* next = rules_.choice();
  if (other_values != nullptr) {
    std::vector<std::string> names;
    for (const Member& declared : members) names.emplace_back(declared.name);
    const Rule* name = terminal(Automaton::none_of(std::move(names), budget_), true);
    const Rule* other = rules_.sequence({name, colon_, other_values});
    next = rules_.sequence(
        {other, rules_.repeat(rules_.sequence({comma_, quote_, other}), 0, kUnbounded), close});
  }
  bool may_close = true;
  for (std::size_t i = members.size(); i-- > 0;) {
    const Rule* after = rules_.sequence({comma_, quote_, next});
    if (may_close) after = rules_.choice({after, close});
    const Rule* from_here = rules_.sequence({member(members[i]), after});
    next = members[i].is_required ? from_here : rules_.choice({from_here, next});
    may_close &= !members[i].is_required;
  }
  const Rule* body = rules_.sequence({quote_, next});
  if (may_close) body = rules_.choice({body, brace});
  return rules_.sequence({rules_.literal("{"), space_, body});
}

const Rule* JsonRules::one_of(std::span<const Json* const> values) {
  Rule* options = rules_.choice();
  std::vector<std::string> scalars;
  for (const Json* value : values) {
    if (value->is_structured()) {
      options->parts.push_back(container(*value));
    } else {
      budget_.spend(scalars.emplace_back(dump_json(*value)).size());
    }
  }
  options->parts.push_back(terminal(Automaton::one_of(std::move(scalars), budget_)));
  return options;
}

const Rule* JsonRules::container(const Json& value) {
  std::vector<const Rule*> parts;
  for (const Json& part : value) parts.push_back(one_of(std::vector{&part}));
  if (value.is_array()) return array(parts, rules_.choice(), parts.size(), parts.size());
  std::vector<Member> members;
  for (const auto& entry : value.get_ref<const Json::object_t&>()) {
    members.push_back({entry.first, parts[members.size()], true});
  }
  return object(members, nullptr);
}

const Rule* JsonRules::any_value() {
  if (any_value_ != nullptr) return any_value_;
  const Rule* scalar = rules_.choice({null_, boolean_, number({}), string(nullptr, 0, kUnbounded)});
  any_value_ = scalar;
  for (int depth = 0; depth < kMaxFreeDepth; ++depth) {
    any_value_ =
        rules_.choice({scalar, array({}, any_value_, 0, kUnbounded), object({}, any_value_)});
  }
  return any_value_;
}

}  // namespace graft::grammar
