#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "grammar/terminal.h"

namespace graft::grammar {

/// A rule of a context-free grammar.
struct Rule {
  enum class Kind : std::uint8_t { Literal, Terminal, Sequence, Choice, Repeat };

  Kind kind = Kind::Choice;
  std::string text;
  Terminal terminal;
  std::vector<const Rule*> parts;
  /// How often a repeat's one part comes.
  std::uint32_t min = 0;
  std::uint32_t max = 0;
  /// Whether the rule matches any text at all, and the empty text. `Rules::finish` sets both.
  bool is_possible = false;
  bool may_be_empty = false;
};

/// Owns rules, which may refer to each other in cycles and to those of finished owners.
class Rules {
 public:
  Rules() = default;
  Rules(const Rules&) = delete;
  Rules& operator=(const Rules&) = delete;

  const Rule* literal(std::string text);
  const Rule* terminal(Terminal terminal);
  const Rule* sequence(std::vector<const Rule*> parts);
  /// Options may be added until `finish`, which is how cycles are made.
  Rule* choice(std::vector<const Rule*> options = {});
  const Rule* repeat(const Rule* part, std::uint32_t min, std::uint32_t max);

  void finish();

 private:
  /// Gives a property to each rule that has it through its parts.
  void spread(bool Rule::*property);

  std::deque<Rule> rules_;
};

}  // namespace graft::grammar
