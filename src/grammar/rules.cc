#include "grammar/rules.h"

#include <unordered_map>
#include <utility>

namespace graft::grammar {

const Rule* Rules::literal(std::string text) {
  const bool is_empty = text.empty();
  return &rules_.emplace_back(Rule{.kind = Rule::Kind::Literal,
                                   .text = std::move(text),
                                   .is_possible = true,
                                   .may_be_empty = is_empty});
}

const Rule* Rules::terminal(Terminal terminal) {
  Rule& rule =
      rules_.emplace_back(Rule{.kind = Rule::Kind::Terminal, .terminal = std::move(terminal)});
  rule.is_possible = rule.terminal.is_possible();
  rule.may_be_empty = rule.terminal.may_end({});
  return &rule;
}

const Rule* Rules::sequence(std::vector<const Rule*> parts) {
  if (parts.empty()) return literal("");
  return &rules_.emplace_back(Rule{.kind = Rule::Kind::Sequence, .parts = std::move(parts)});
}

Rule* Rules::choice(std::vector<const Rule*> options) {
  return &rules_.emplace_back(Rule{.kind = Rule::Kind::Choice, .parts = std::move(options)});
}

const Rule* Rules::repeat(const Rule* part, std::uint32_t min, std::uint32_t max) {
  if (min > max) return choice();
  return &rules_.emplace_back(Rule{.kind = Rule::Kind::Repeat,
                                   .parts = {part},
                                   .min = min,
                                   .max = max,
                                   .is_possible = min == 0,
                                   .may_be_empty = min == 0});
}

void Rules::finish() {
  spread(&Rule::is_possible);
  spread(&Rule::may_be_empty);
}

void Rules::spread(bool Rule::*property) {
  std::unordered_map<const Rule*, std::vector<std::size_t>> users;
  std::vector<std::size_t> missing;
  for (const Rule& rule : rules_) {
    for (const Rule* part : rule.parts) users[part].push_back(missing.size());
    missing.push_back(rule.kind == Rule::Kind::Sequence ? rule.parts.size() : 1);
  }
  std::vector<const Rule*> holders;
  for (const auto& entry : users) {
    if (entry.first->*property) holders.push_back(entry.first);
  }
  while (!holders.empty()) {
    const Rule* holder = holders.back();
    holders.pop_back();
    for (const std::size_t user : users[holder]) {
      if (rules_[user].*property || --missing[user] > 0) continue;
      rules_[user].*property = true;
      holders.push_back(&rules_[user]);
    }
  }
}

}  // namespace graft::grammar
