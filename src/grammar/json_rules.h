#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>

#include "base/json_fwd.h"
#include "grammar/numbers.h"
#include "grammar/rules.h"

namespace graft::grammar {

/// Makes rules for JSON's syntax. None of them begins or ends with white space.
class JsonRules {
 public:
  struct Member {
    std::string_view name;
    const Rule* value = nullptr;
    bool is_required = false;
  };

  JsonRules(Rules& rules, Budget& budget);

  const Rule* null() const { return null_; }
  const Rule* boolean() const { return boolean_; }
  const Rule* number(const NumberLimits& limits);
  /// Without `texts`, any of that many characters.
  const Rule* string(std::shared_ptr<const Automaton> texts, std::uint32_t min, std::uint32_t max);
  const Rule* array(std::span<const Rule* const> first_items, const Rule* other_items,
                    std::uint32_t min, std::uint32_t max);
  /// The members in their order, and then, unless `other_values` is null, any with other names.
  const Rule* object(std::span<const Member> members, const Rule* other_values);
  const Rule* one_of(std::span<const Json* const> values);
  const Rule* any_value();

 private:
  const Rule* terminal(Automaton automaton, bool is_quoted = false);
  /// A member after its opening quote.
  const Rule* member(const Member& member);
  const Rule* container(const Json& value);

  Rules& rules_;
  Budget& budget_;
  std::shared_ptr<const Automaton> any_text_;
  const Rule* null_;
  const Rule* boolean_;
  const Rule* space_;
  const Rule* quote_;
  const Rule* comma_;
  const Rule* colon_;
  const Rule* any_value_ = nullptr;
  std::map<NumberLimits, const Rule*> numbers_;
};

}  // namespace graft::grammar
