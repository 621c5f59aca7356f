#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "grammar/budget.h"

namespace graft::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;
inline constexpr char32_t kLastSurrogate = 0xDFFF;
inline constexpr std::uint32_t kUnbounded = std::numeric_limits<std::uint32_t>::max();

/// A deterministic automaton over characters, which starts in state 0. No edge holds a surrogate,
/// and each leads to a state from which some text is accepted.
class Automaton {
 public:
  struct Edge {
    char32_t first;
    char32_t last;
    std::uint32_t target;
  };

  /// Makes a state of each key that can be reached from `start`. `expand(key, add)` returns whether
  /// the state accepts, and calls `add(first, last, next_key)` for its edges in ascending order.
  template <class Key, class Expand>
  static Automaton explore(const Key& start, Budget& budget, const Expand& expand);

  static Automaton any_text();
  static Automaton one_of(std::vector<std::string> texts, Budget& budget);
  static Automaton none_of(std::vector<std::string> texts, Budget& budget);
  /// Any text up to and including the first `end`.
  static Automaton through(std::string_view end, Budget& budget);
  /// The texts that contain none of `parts`, which are not empty.
  static Automaton without(const std::vector<std::string>& parts, Budget& budget);
  static Automaton at_least(std::uint32_t characters, Budget& budget);

  Automaton intersect(const Automaton& other, Budget& budget) const;

  /// The edges of `state` that hold a character from `first` to `last`.
  std::span<const Edge> edges(std::uint32_t state, char32_t first = 0,
                              char32_t last = kLastCharacter) const;
  /// The fewest characters from `state` to acceptance; kUnbounded if there is no way.
  std::uint32_t distance(std::uint32_t state) const { return states_[state].distance; }
  bool accepts(std::string_view text) const;
  /// Whether every text is the beginning of an accepted one.
  bool is_open() const { return is_open_; }
  std::size_t size() const { return states_.size(); }

 private:
  struct State {
    void add_edge(Edge edge);

    std::vector<Edge> edges;
    std::uint32_t distance = kUnbounded;
  };

  static Automaton listed(std::vector<std::string> texts, bool accepts_listed, Budget& budget);
  void drop_dead_ends();

  std::vector<State> states_;
  bool is_open_ = false;
};

template <class Key, class Expand>
Automaton Automaton::explore(const Key& start, Budget& budget, const Expand& expand) {
  constexpr std::size_t kStepsOfState = 8;
  std::map<Key, std::uint32_t> numbers{{start, 0}};
  std::vector<const Key*> keys{&numbers.begin()->first};
  Automaton result;
  while (result.size() < keys.size()) {
    budget.spend(kStepsOfState);
    State state;
    const auto add = [&](char32_t first, char32_t last, const Key& next) {
      budget.spend(1);
      const auto [entry, is_new] = numbers.try_emplace(next, keys.size());
      if (is_new) keys.push_back(&entry->first);
      state.add_edge({first, last, entry->second});
    };
    if (expand(*keys[result.size()], add)) state.distance = 0;
    result.states_.push_back(std::move(state));
  }
  result.drop_dead_ends();
  return result;
}

}  // namespace graft::grammar
