#include "grammar/pattern.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft::grammar {
namespace {

/// Sorted ranges of characters that do not overlap. Each includes its last character.
using CharacterRanges = std::vector<std::pair<char32_t, char32_t>>;

/// A class of a regular expression. Dialects differ beyond ASCII, so it has two bounds.
struct CharacterClass {
  static CharacterClass range(char32_t first, char32_t last);
  static CharacterClass dot();
  /// For the letter of \d, \s, \w or one of their opposites.
  static std::optional<CharacterClass> named(char letter);
  static CharacterClass join(const std::vector<CharacterClass>& parts);

  CharacterClass negated() const;
  bool operator==(const CharacterClass&) const = default;

  CharacterRanges in_every_dialect;
  CharacterRanges in_some_dialect;
};

CharacterRanges complement(const CharacterRanges& ranges) {
  CharacterRanges result;
  char32_t next = 0;
  for (const auto& [first, last] : ranges) {
    if (next < first) result.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) result.emplace_back(next, kLastCharacter);
  return result;
}

CharacterRanges unite(const std::vector<CharacterClass>& parts,
                      CharacterRanges CharacterClass::*bound) {
  CharacterRanges all;
  for (const CharacterClass& part : parts) {
    all.insert(all.end(), (part.*bound).begin(), (part.*bound).end());
  }
  std::ranges::sort(all);
  return complement(complement(all));
}

CharacterClass perhaps_beyond_ascii(const CharacterRanges& ascii) {
  CharacterClass result{ascii, ascii};
  result.in_some_dialect.emplace_back(0x80, kLastCharacter);
  return result;
}

CharacterClass CharacterClass::range(char32_t first, char32_t last) {
  const CharacterRanges ranges{{first, last}};
  return {ranges, ranges};
}

CharacterClass CharacterClass::dot() {
  return {complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}), complement({{'\n', '\n'}})};
}

std::optional<CharacterClass> CharacterClass::named(char letter) {
  switch (letter) {
    case 'd':
      return perhaps_beyond_ascii({{'0', '9'}});
    case 'w':
      return perhaps_beyond_ascii({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    case 's': {
      const CharacterRanges all_spaces{{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},
                                       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                                       {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                       {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
      return CharacterClass{{{'\t', '\r'}, {' ', ' '}}, all_spaces};
    }
    case 'D':
    case 'W':
    case 'S':
      return named(static_cast<char>(letter - 'A' + 'a'))->negated();
    default:
      return std::nullopt;
  }
}

CharacterClass CharacterClass::join(const std::vector<CharacterClass>& parts) {
  const auto has = [&](char letter) {
    return std::ranges::find(parts, named(letter)) != parts.end();
  };
  // Such a pair holds everything, wherever a dialect draws the line between the two.
  if ((has('s') && has('S')) || (has('d') && has('D')) || (has('w') && has('W'))) {
    return range(0, kLastCharacter);
  }
  return {unite(parts, &CharacterClass::in_every_dialect),
          unite(parts, &CharacterClass::in_some_dialect)};
}

CharacterClass CharacterClass::negated() const {
  return {complement(in_some_dialect), complement(in_every_dialect)};
}

constexpr int kMaxGroupDepth = 64;

using Place = std::uint32_t;

/// A state of a nondeterministic automaton.
struct Node {
  enum class Anchor : std::uint8_t { None, Start, End };

  /// Reading one of these leads to the next node in the list.
  CharacterRanges characters;
  std::vector<Place> jumps;
  /// Where in the text the jumps may be taken.
  Anchor anchor = Anchor::None;
};

/// Each function that reads adds nodes that lead on from `from`, and returns the last of them.
class Parser {
 public:
  Parser(std::string_view pattern, Budget& budget) : rest_(pattern), budget_(budget) {}

  /// The first node is the start, and the last one is reached once there has been a match.
  std::vector<Node> parse() {
    const Place start = add_node();
    jump(add_characters(start, CharacterClass::range(0, kLastCharacter)), start);
    const Place end = read_options(start, 0);
    if (!rest_.empty()) fail_input("a ')' has no '('");
    add_after(end);
    return std::move(nodes_);
  }

 private:
  struct Counts {
    std::uint32_t min = 0;
    std::uint32_t max = kUnbounded;
  };

  Place add_node() {
    budget_.spend(4);
    nodes_.emplace_back();
    return nodes_.size() - 1;
  }

  void jump(Place from, Place to) { nodes_[from].jumps.push_back(to); }

  Place add_after(Place from) {
    const Place added = add_node();
    jump(from, added);
    return added;
  }

  Place add_characters(Place from, CharacterClass characters) {
    const Place reader = add_after(from);
    nodes_[reader].characters = std::move(characters.in_every_dialect);
    return add_node();
  }

  Place add_anchor(Place from, Node::Anchor anchor) {
    const Place gate = add_after(from);
    nodes_[gate].anchor = anchor;
    return add_after(gate);
  }

  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t read_character() {
    if (rest_.empty()) fail_input("it ends too early");
    budget_.spend(2);
    const auto [code, size] = utf8::character_at(rest_, 0);
    rest_.remove_prefix(size);
    return code;
  }

  std::optional<std::uint32_t> read_number(int base, std::size_t max_digits) {
    const std::string_view digits = rest_.substr(0, max_digits);
    std::uint32_t number = 0;
    const auto [end, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc()) return std::nullopt;
    rest_.remove_prefix(end - digits.data());
    return number;
  }

  Place read_options(Place from, int depth) {
    if (depth > kMaxGroupDepth) fail_input("groups are nested over {} deep", kMaxGroupDepth);
    const Place end = add_node();
    do {
      Place last = from;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') last = read_repeat(last, depth);
      budget_.spend(1);
      jump(last, end);
    } while (skip("|"));
    return end;
  }

  std::optional<Counts> read_counts() {
    constexpr std::size_t kMaxCountDigits = 9;
    if (skip("*")) return Counts{0, kUnbounded};
    if (skip("+")) return Counts{1, kUnbounded};
    if (skip("?")) return Counts{0, 1};
    if (!skip("{")) return std::nullopt;
    const std::optional<std::uint32_t> min = read_number(10, kMaxCountDigits);
    const auto max = skip(",") ? read_number(10, kMaxCountDigits) : min;
    if (!min || !skip("}") || max.value_or(kUnbounded) < *min) {
      fail_input("a count in braces is malformed or too large");
    }
    return Counts{*min, max.value_or(kUnbounded)};
  }

  // Each further copy of the atom is made by reading it again.
  Place read_repeat(Place from, int depth) {
    const std::string_view atom = rest_;
    Place begin = add_after(from);
    Place last = read_atom(begin, depth);
    const std::optional<Counts> counts = read_counts();
    if (!counts) return last;
    skip("?");  // Laziness changes which match is found, not whether one is.
    const std::string_view after = rest_;
    const Place end = add_node();
    if (counts->min == 0) jump(from, end);
    if (counts->max == 0) return end;
    const std::uint32_t copies = counts->max == kUnbounded ? counts->min : counts->max;
    for (std::uint32_t made = 1; made < copies; ++made) {
      if (made >= counts->min) jump(last, end);
      rest_ = atom;
      begin = add_after(last);
      last = read_atom(begin, depth);
    }
    if (counts->max == kUnbounded) jump(last, begin);
    jump(last, end);
    rest_ = after;
    return end;
  }

  Place read_atom(Place from, int depth) {
    if (skip("^")) return add_anchor(from, Node::Anchor::Start);
    if (skip("$")) return add_anchor(from, Node::Anchor::End);
    if (skip(".")) return add_characters(from, CharacterClass::dot());
    if (skip("[")) return add_characters(from, read_class());
    if (skip("(")) return read_group(from, depth);
    if (std::string_view("*+?{").find(rest_[0]) != std::string_view::npos) {
      fail_input("'{}' has nothing to repeat", rest_[0]);
    }
    if (const auto named = read_named_class()) return add_characters(from, *named);
    const char32_t code = read_single();
    return add_characters(from, CharacterClass::range(code, code));
  }

  Place read_group(Place from, int depth) {
    const bool looks_behind = rest_.starts_with("?<=") || rest_.starts_with("?<!");
    if (!looks_behind && (skip("?<") || skip("?P<"))) {
      while (!skip(">")) read_character();
    } else if (!skip("?:") && skip("?")) {
      fail_input("lookaround and flags are not supported");
    }
    const Place end = read_options(from, depth + 1);
    if (!skip(")")) fail_input("a '(' has no ')'");
    return end;
  }

  CharacterClass read_class() {
    const bool is_negated = skip("^");
    if (rest_.starts_with(']')) fail_input("a class is empty");
    std::vector<CharacterClass> parts;
    while (!skip("]")) {
      if (rest_.starts_with("[:")) fail_input("POSIX classes are not supported");
      if (auto named = read_named_class()) {
        parts.push_back(std::move(*named));
        continue;
      }
      const char32_t first = read_single();
      const char32_t last = !rest_.starts_with("-]") && skip("-") ? read_single() : first;
      if (last < first) fail_input("a range is out of order");
      parts.push_back(CharacterClass::range(first, last));
    }
    budget_.spend(16);
    const CharacterClass all = CharacterClass::join(parts);
    return is_negated ? all.negated() : all;
  }

  std::optional<CharacterClass> read_named_class() {
    if (rest_.size() < 2 || rest_[0] != '\\') return std::nullopt;
    std::optional<CharacterClass> named = CharacterClass::named(rest_[1]);
    if (named) {
      budget_.spend(16);
      rest_.remove_prefix(2);
    }
    return named;
  }

  char32_t read_single() {
    if (!skip("\\")) return read_character();
    if (skip("x")) return read_hex(2);
    if (skip("u")) return read_hex(4);
    const char32_t code = read_character();
    const std::size_t control = std::u32string_view(U"tnvfr").find(code);
    if (control != std::u32string_view::npos) return '\t' + control;
    if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) {
      fail_input("\\{} is not supported", static_cast<char>(code));
    }
    return code;
  }

  char32_t read_hex(std::size_t digits) {
    const std::size_t before = rest_.size();
    const std::optional<std::uint32_t> code = read_number(16, digits);
    if (before - rest_.size() != digits) fail_input("an escape needs {} hex digits", digits);
    if (*code >= 0xD800 && *code <= 0xDFFF) fail_input("surrogates are not supported");
    return *code;
  }

  std::string_view rest_;
  Budget& budget_;
  std::vector<Node> nodes_;
};

/// The subset construction.
class Determinizer {
 public:
  Determinizer(std::vector<Node> nodes, Budget& budget)
      : nodes_(std::move(nodes)), matched_(nodes_.size() - 1), budget_(budget) {}

  Automaton run() {
    return Automaton::explore(Key({0}, true), budget_, [&](const Key& key, const auto& add) {
      const auto& [places, at_start] = key;
      const std::set<Place> reached = follow_jumps(places, at_start, false);
      if (reached.contains(matched_)) {
        add(0, kLastCharacter, Key({matched_}, false));
        return true;
      }
      for_each_range(reached, [&](char32_t first, char32_t last, const std::set<Place>& next) {
        budget_.spend(next.size());
        add(first, last, Key({next.begin(), next.end()}, false));
      });
      return follow_jumps(places, at_start, true).contains(matched_);
    });
  }

 private:
  /// The nodes that the last character led to, and whether there was none yet.
  using Key = std::pair<std::vector<Place>, bool>;

  std::set<Place> follow_jumps(std::vector<Place> agenda, bool at_start, bool at_end) {
    std::set<Place> reached;
    while (!agenda.empty()) {
      budget_.spend(1);
      const Node& node = nodes_[agenda.back()];
      const bool is_new = reached.insert(agenda.back()).second;
      agenda.pop_back();
      const bool is_barred = (node.anchor == Node::Anchor::Start && !at_start) ||
                             (node.anchor == Node::Anchor::End && !at_end);
      if (is_new && !is_barred) agenda.insert(agenda.end(), node.jumps.begin(), node.jumps.end());
    }
    return reached;
  }

  // Cuts the characters into ranges that each lead from `places` to one set of nodes.
  template <class Visit>
  void for_each_range(const std::set<Place>& places, const Visit& visit) {
    std::vector<std::pair<char32_t, Place>> toggles;
    for (const Place place : places) {
      budget_.spend(2 * nodes_[place].characters.size());
      for (const auto& [first, last] : nodes_[place].characters) {
        toggles.emplace_back(first, place + 1);
        toggles.emplace_back(last + 1, place + 1);
      }
    }
    std::ranges::sort(toggles);
    std::set<Place> next;
    char32_t first = 0;
    for (const auto& [code, place] : toggles) {
      if (first < code && !next.empty()) visit(first, code - 1, next);
      first = code;
      if (next.erase(place) == 0) next.insert(place);
    }
  }

  std::vector<Node> nodes_;
  Place matched_;
  Budget& budget_;
};

}  // namespace

Automaton compile_pattern(std::string_view pattern, Budget& budget) {
  return Determinizer(Parser(pattern, budget).parse(), budget).run();
}

}  // namespace graft::grammar
