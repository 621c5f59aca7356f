#pragma once

#include <optional>
#include <utility>
#include <vector>

namespace graft::grammar {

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

}  // namespace graft::grammar
