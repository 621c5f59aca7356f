#include "grammar/schema_logic.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/error.h"

namespace graft::grammar {
namespace {

constexpr int kMaxChain = 64;
constexpr int kMaxValidationDepth = 256;
constexpr int kMaxProofDepth = 4;

Types type_of(const Json& value) {
  if (value.is_null()) return kNull;
  if (value.is_boolean()) return kBoolean;
  if (value.is_string()) return kString;
  if (value.is_array()) return kArray;
  if (value.is_object()) return kObject;
  return std::floor(value.get<Number>()) == value.get<Number>() ? kInteger : kFraction;
}

// The longest chain of references and combinations from `schema`, which is `depth` links into one.
int chain_length(const Schema& schema, int depth, std::unordered_map<const Schema*, int>& known) {
  constexpr int kUnderWay = -1;
  const auto [entry, is_new] = known.try_emplace(&schema, kUnderWay);
  int& length = entry->second;
  if (!is_new && length == kUnderWay) {
    fail_input("the schema at {} is its own '$ref', with no object or array between", schema.place);
  }
  if (depth + length > kMaxChain) {
    fail_input("the schema at {} is in a chain of over {} '$ref's and combinations", schema.place,
               kMaxChain);
  }
  if (!is_new) return length;
  int longest = 0;
  for (const auto* parts : {&schema.all_of, &schema.options}) {
    for (const Schema* part : *parts) {
      longest = std::max(longest, 1 + chain_length(*part, depth + 1, known));
    }
  }
  return length = longest;
}

/// Tests the values of an `enum` or `const` against the other keywords.
class Validator {
 public:
  explicit Validator(Budget& budget) : budget_(budget) {}

  bool passes(const Json& value, const Schema* schema, int depth) {
    if (schema == nullptr) return true;
    budget_.spend(1);
    if (depth > kMaxValidationDepth) {
      fail_input("an 'enum' or 'const' is nested too deeply for the schema at {}", schema->place);
    }
    const auto passes_part = [&](const Schema* part) { return passes(value, part, depth + 1); };
    if ((schema->types & type_of(value)) == 0) return false;
    if (schema->values && !schema->values->contains(canonical_text(value, budget_))) return false;
    if (!std::ranges::all_of(schema->all_of, passes_part)) return false;
    // Counting the options that pass would not do, since patterns err towards failing.
    if (schema->is_exclusive) check_exclusive(*schema, type_of(value), budget_);
    if (!schema->options.empty() && std::ranges::none_of(schema->options, passes_part))
      return false;
    if (value.is_string()) return passes_string(value.get_ref<const std::string&>(), *schema);
    if (value.is_array()) return passes_array(value, *schema, depth);
    if (value.is_object()) return passes_object(value, *schema, depth);
    return !value.is_number() || schema->numbers.contains(value.get<Number>());
  }

 private:
  bool passes_string(std::string_view text, const Schema& schema) {
    budget_.spend(text.size() / 4);
    const std::size_t length = text.size() - std::ranges::count_if(text, utf8::is_continuation);
    return length >= schema.min_length && length <= schema.max_length &&
           std::ranges::all_of(schema.patterns,
                               [&](const auto& pattern) { return pattern->accepts(text); });
  }

  bool passes_array(const Json& array, const Schema& schema, int depth) {
    budget_.spend(array.size());
    for (std::size_t i = 0; i < array.size(); ++i) {
      if (!passes(array[i], schema.item(i), depth + 1)) return false;
    }
    return array.size() >= schema.min_items && array.size() <= schema.max_items;
  }

  bool passes_object(const Json& object, const Schema& schema, int depth) {
    std::size_t required = 0;
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      budget_.spend(1 + name.size() / 16);
      if (!passes(value, schema.property(name), depth + 1)) return false;
      required += schema.required.count(name);
    }
    return required == schema.required.size();
  }

  Budget& budget_;
};

/// Shows that no value satisfies some schemas together. False means only that it found no proof.
class Prover {
 public:
  explicit Prover(Budget& budget) : budget_(budget) {}

  // The options of the first `decided` schemas are already chosen.
  bool is_empty(const Conjunction& all, Types types, std::size_t decided, int depth) {
    budget_.spend(all.size());
    types &= common_types(all);
    if (types == 0 || shares_no_value(all, types)) return true;
    if (depth == kMaxProofDepth) return false;
    return (types == kObject && lacks_a_property(all, depth)) ||
           fails_each_option(all, types, decided, depth);
  }

 private:
  bool shares_no_value(const Conjunction& all, Types types) {
    const auto listing =
        std::ranges::find_if(all, [](const Schema* schema) { return schema->values.has_value(); });
    return listing != all.end() &&
           std::ranges::none_of(*(*listing)->values, [&](const auto& entry) {
             budget_.spend(all.size() * (1 + entry.first.size() / 64));
             return (type_of(*entry.second) & types) != 0 &&
                    std::ranges::all_of(all, [&](const Schema* schema) {
                      return !schema->values || schema->values->contains(entry.first);
                    });
           });
  }

  bool lacks_a_property(const Conjunction& all, int depth) {
    // A tag is the usual proof, so no property is searched deeply before all were glanced at.
    for (const int next_depth : {kMaxProofDepth, depth + 1}) {
      for (const Schema* owner : all) {
        for (const std::string_view name : owner->required) {
          budget_.spend(all.size() * (1 + name.size() / 64));
          Conjunction of_value;
          for (const Schema* schema : all) conjoin(schema->property(name), of_value, budget_);
          if (is_empty(of_value, kAnyType, 0, next_depth)) return true;
        }
      }
    }
    return false;
  }

  bool fails_each_option(const Conjunction& all, Types types, std::size_t decided, int depth) {
    while (decided < all.size() && all[decided]->options.empty()) ++decided;
    return decided < all.size() &&
           std::ranges::all_of(all[decided]->options, [&](const Schema* option) {
             Conjunction chosen = all;
             conjoin(option, chosen, budget_);
             return is_empty(chosen, types, decided + 1, depth + 1);
           });
  }

  Budget& budget_;
};

}  // namespace

std::string canonical_text(const Json& value, Budget& budget) {
  std::string text;
  if (value.is_structured()) {
    std::vector<std::string> parts;
    for (auto part = value.begin(); part != value.end(); ++part) {
      parts.push_back((value.is_object() ? dump_json(part.key()) : "") +
                      canonical_text(*part, budget));
    }
    if (value.is_object()) std::ranges::sort(parts);
    text = value.is_object() ? "{" : "[";
    for (const std::string& part : parts) text.append(part).append(",");
    text += ')';
  } else if (type_of(value) == kInteger) {
    // Adding zero drops the sign of -0.
    text = fmt::format("{:.0f}", value.get<Number>() + 0);
  } else {
    text = dump_json(value);
  }
  budget.spend(4 + text.size() / 8);
  return text;
}

void check_references(const std::deque<Schema>& schemas) {
  std::unordered_map<const Schema*, int> known;
  for (const Schema& schema : schemas) chain_length(schema, 0, known);
}

void conjoin(const Schema* schema, Conjunction& all, Budget& budget) {
  if (schema == nullptr) return;
  budget.spend(1 + all.size() / 16);
  if (std::ranges::find(all, schema) != all.end()) return;
  if (schema->asserts) all.push_back(schema);
  for (const Schema* part : schema->all_of) conjoin(part, all, budget);
}

Types common_types(const Conjunction& all) {
  Types types = kAnyType;
  for (const Schema* schema : all) types &= schema->types;
  return types;
}

bool satisfies(const Json& value, const Conjunction& all, Budget& budget) {
  return std::ranges::all_of(
      all, [&](const Schema* schema) { return Validator(budget).passes(value, schema, 0); });
}

void check_exclusive(const Schema& choice, Types types, Budget& budget) {
  for (std::size_t second = 1; second < choice.options.size(); ++second) {
    for (std::size_t first = 0; first < second; ++first) {
      Conjunction both;
      conjoin(choice.options[first], both, budget);
      conjoin(choice.options[second], both, budget);
      if (!Prover(budget).is_empty(both, types, 0, 0)) {
        fail_input("the schema's 'oneOf' at {}: a value may satisfy options {} and {}; use 'anyOf'",
                   choice.place, first, second);
      }
    }
  }
}

}  // namespace graft::grammar
