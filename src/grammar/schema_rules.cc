#include "grammar/schema_rules.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "grammar/json_rules.h"
#include "grammar/schema_logic.h"

namespace graft::grammar {
namespace {

constexpr std::size_t kStepsOfGoal = 32;

/// Makes one rule for each conjunction of schemas that some value must satisfy. Keywords beside a
/// `$ref` or an `anyOf` thus need no merging, and recursion ends at a conjunction seen before.
class Compiler {
 public:
  Compiler(Rules& rules, Budget& budget) : rules_(rules), budget_(budget), json_(rules, budget) {}

  const Rule* run(const Schema& root) {
    Conjunction all;
    conjoin(&root, all, budget_);
    const Rule* result = rule_for({all});
    for (; !unbuilt_.empty(); unbuilt_.pop_front()) {
      const auto& [goal, rule] = *unbuilt_.front();
      rule->parts = alternatives(goal);
    }
    return result;
  }

 private:
  struct Goal {
    Conjunction all;
    /// The options of this many of the schemas are already chosen.
    std::size_t decided = 0;

    auto operator<=>(const Goal&) const = default;
  };

  const Rule* rule_for(Goal goal) {
    budget_.spend(kStepsOfGoal + goal.all.size());
    const auto [entry, is_new] = goals_.try_emplace(std::move(goal));
    if (is_new) {
      entry->second = rules_.choice();
      unbuilt_.emplace_back(entry);
    }
    return entry->second;
  }

  // The rule for an item or a property, whose schema `select` finds in each of `all`.
  template <class Select>
  const Rule* rule_within(const Conjunction& all, const Select& select) {
    budget_.spend(all.size());
    Goal goal;
    for (const Schema* schema : all) conjoin(select(*schema), goal.all, budget_);
    return rule_for(std::move(goal));
  }

  std::vector<const Rule*> alternatives(const Goal& goal) {
    const Conjunction& all = goal.all;
    Types types = common_types(all);
    if (types == 0) return {};
    if (all.empty()) return {json_.any_value()};
    for (const Schema* schema : all) {
      if (schema->values) return {listed(*schema, all)};
    }
    for (std::size_t i = goal.decided; i < all.size(); ++i) {
      if (!all[i]->options.empty()) return branches(all, i);
    }
    if (types == kAnyType && lists_properties(all)) types = kObject;
    std::vector<const Rule*> result;
    if ((types & kNull) != 0) result.push_back(json_.null());
    if ((types & kBoolean) != 0) result.push_back(json_.boolean());
    if ((types & kInteger) != 0) result.push_back(number(all, (types & kFraction) != 0));
    if ((types & kString) != 0) result.push_back(string(all));
    if ((types & kArray) != 0) result.push_back(array(all));
    if ((types & kObject) != 0) result.push_back(object(all));
    return result;
  }

  static bool lists_properties(const Conjunction& all) {
    return std::ranges::any_of(all, [](const Schema* schema) { return !schema->names.empty(); });
  }

  const Rule* listed(const Schema& listing, const Conjunction& all) {
    std::vector<const Json*> values;
    for (const auto& entry : *listing.values) {
      if (satisfies(*entry.second, all, budget_)) values.push_back(entry.second);
    }
    return json_.one_of(values);
  }

  std::vector<const Rule*> branches(const Conjunction& all, std::size_t index) {
    if (all[index]->is_exclusive) check_exclusive(*all[index], common_types(all), budget_);
    std::vector<const Rule*> result;
    for (const Schema* option : all[index]->options) {
      // A choice that stands alone adds nothing to its options, which can then share their rules.
      Goal chosen = all.size() == 1 ? Goal() : Goal{all, index + 1};
      conjoin(option, chosen.all, budget_);
      result.push_back(rule_for(std::move(chosen)));
    }
    return result;
  }

  const Rule* number(const Conjunction& all, bool has_fractions) {
    NumberLimits limits{.multiple_of = has_fractions ? 0U : 1U};
    for (const Schema* schema : all) limits.narrow(schema->numbers);
    return json_.number(limits);
  }

  const Rule* string(const Conjunction& all) {
    std::shared_ptr<const Automaton> texts;
    std::uint32_t min = 0;
    std::uint32_t max = kUnbounded;
    for (const Schema* schema : all) {
      min = std::max(min, schema->min_length);
      max = std::min(max, schema->max_length);
      for (const auto& pattern : schema->patterns) {
        texts = texts ? std::make_shared<Automaton>(texts->intersect(*pattern, budget_)) : pattern;
      }
    }
    return json_.string(std::move(texts), min, max);
  }

  const Rule* array(const Conjunction& all) {
    std::size_t spelt = 0;
    std::uint32_t min = 0;
    std::uint32_t max = kUnbounded;
    for (const Schema* schema : all) {
      spelt = std::max(spelt, schema->first_items.size());
      min = std::max(min, schema->min_items);
      max = std::min(max, schema->max_items);
    }
    std::vector<const Rule*> items;
    for (std::size_t i = 0; i <= spelt; ++i) {
      items.push_back(rule_within(all, [&](const Schema& schema) { return schema.item(i); }));
    }
    return json_.array(std::span(items).first(spelt), items.back(), min, max);
  }

  const Rule* object(const Conjunction& all) {
    std::vector<JsonRules::Member> members;
    std::map<std::string_view, std::size_t> places;
    const auto member = [&](std::string_view name) -> JsonRules::Member& {
      budget_.spend(1 + all.size() * name.size() / 64);
      const auto [place, is_new] = places.try_emplace(name, members.size());
      if (is_new) {
        members.push_back(
            {name, rule_within(all, [&](const Schema& schema) { return schema.property(name); })});
      }
      return members[place->second];
    };
    for (const Schema* schema : all) {
      for (const std::string_view name : schema->names) member(name);
    }
    // Whoever lists properties and says nothing of others does not want a model to invent any.
    bool has_others = members.empty();
    for (const Schema* schema : all) {
      for (const std::string_view name : schema->required) member(name).is_required = true;
      has_others |= schema->other_properties != nullptr;
    }
    const bool forbids_others = std::ranges::any_of(all, [](const Schema* schema) {
      return schema->other_properties != nullptr && schema->other_properties->types == 0;
    });
    if (!has_others || forbids_others) return json_.object(members, nullptr);
    return json_.object(
        members, rule_within(all, [](const Schema& schema) { return schema.other_properties; }));
  }

  Rules& rules_;
  Budget& budget_;
  JsonRules json_;
  std::map<Goal, Rule*> goals_;
  std::deque<std::map<Goal, Rule*>::iterator> unbuilt_;
};

}  // namespace

const Rule* add_schema_rules(const Json& schema, Rules& rules) {
  Budget budget;
  const std::deque<Schema> schemas = read_schemas(schema, budget);
  return Compiler(rules, budget).run(schemas.front());
}

}  // namespace graft::grammar
