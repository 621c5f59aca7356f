#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "grammar/budget.h"
#include "grammar/rules.h"

namespace graft::grammar {

/// An Earley recogniser that numbers its sets by their content, and so becomes a deterministic
/// automaton over bytes as it is used. Ambiguity costs no exponential time, and depth no stack.
class Matcher {
 public:
  using State = std::uint32_t;
  /// No text of the grammar begins so. From every other state, some text can be completed.
  static constexpr State kDead = 0;

  /// `root` must outlive the matcher.
  explicit Matcher(const Rule& root);

  /// After the bytes that `advance` has read.
  State current() const { return current_; }
  void advance(std::string_view bytes);

  /// Looks ahead. Throws InputError if the work since the last `advance` is beyond the budget.
  State next(State state, std::uint8_t byte) {
    const State known = table_[state * kBytes + byte];
    return known != kUnknown ? known : learn(state, byte);
  }

  bool is_complete(State state) const { return states_[state]->is_complete; }
  /// If `state` takes any `enough` characters that need no escape in a JSON string, that number. If
  /// it takes any of a smaller number and never more, the smaller one.
  std::optional<std::uint32_t> free_room(State state, std::uint32_t enough) const;
  /// Changes when `advance` has renumbered the states to free memory.
  std::size_t generation() const { return generation_; }

 private:
  static constexpr std::size_t kBytes = 256;
  static constexpr State kUnknown = kUnbounded;
  /// Origins that are no context's number: the set that holds the item, and the root's caller.
  static constexpr std::uint32_t kHere = kUnbounded;
  static constexpr std::uint32_t kOutside = kUnbounded - 1;

  struct Item {
    const Rule* rule = nullptr;
    /// The context in which the rule began.
    std::uint32_t origin = kHere;
    Cursor cursor;

    auto operator<=>(const Item&) const = default;
  };

  struct Call {
    const Rule* callee = nullptr;
    /// The caller, once the callee has matched.
    Item resumed;

    auto operator<=>(const Call&) const = default;
  };

  /// The calls made at one place in the text, sorted.
  using Context = std::vector<Call>;

  struct Readers {
    /// The literals and terminals that may read the next byte, sorted.
    std::vector<Item> items;
    bool is_complete = false;

    auto operator<=>(const Readers&) const = default;
  };

  class Closure;

  State learn(State state, std::uint8_t byte);
  State close(std::vector<Item> items);
  State add_state(Readers readers);
  std::uint32_t add_context(Context context);
  void forget_all_but_current();

  std::map<Readers, State> state_numbers_;
  std::vector<const Readers*> states_;
  std::map<Context, std::uint32_t> context_numbers_;
  std::vector<const Context*> contexts_;
  /// [state, byte]
  std::vector<State> table_;
  State current_ = kDead;
  Budget budget_;
  std::size_t held_bytes_ = 0;
  std::size_t needed_bytes_ = 0;
  std::size_t generation_ = 0;
};

}  // namespace graft::grammar
