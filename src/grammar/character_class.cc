#include "grammar/character_class.h"

#include <algorithm>

#include "grammar/automaton.h"

namespace graft::grammar {
namespace {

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

}  // namespace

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

}  // namespace graft::grammar
