#include "grammar/terminal.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <string_view>

#include "base/utf8.h"

namespace graft::grammar {
namespace {

using Phase = Cursor::Phase;
using Next = std::optional<Cursor>;

constexpr char32_t kHighSurrogates = 0xD800;
constexpr char32_t kLowSurrogates = 0xDC00;

char32_t join_surrogates(char32_t high, char32_t low) {
  return 0x10000 + ((high - kHighSurrogates) << 10) + (low - kLowSurrogates);
}

Next only_if(bool holds, Cursor cursor) { return holds ? Next(cursor) : std::nullopt; }

bool fits(const Terminal& terminal, Cursor cursor, Automaton::Edge edge) {
  return std::uint64_t{cursor.count} + 1 + terminal.automaton->distance(edge.target) <=
         terminal.max;
}

bool allows_some(const Terminal& terminal, Cursor cursor, char32_t first, char32_t last) {
  return first <= last &&
         std::ranges::any_of(terminal.automaton->edges(cursor.at, first, last),
                             [&](Automaton::Edge edge) { return fits(terminal, cursor, edge); });
}

// Follows the edge that holds every character from `first` to `last`, if there is one.
Next take(const Terminal& terminal, Cursor cursor, char32_t first, char32_t last) {
  const auto edges = terminal.automaton->edges(cursor.at, first, first);
  if (edges.empty() || edges[0].last < last || !fits(terminal, cursor, edges[0])) return {};
  const bool counts = terminal.max != kUnbounded || cursor.count < terminal.min;
  return Cursor{.at = edges[0].target, .count = cursor.count + (counts ? 1 : 0)};
}

Next take(const Terminal& terminal, Cursor cursor, char32_t code) {
  return take(terminal, cursor, code, code);
}

// Characters below `shortest` have a shorter form than the one being read.
Next narrow_utf8(const Terminal& terminal, Cursor cursor, char32_t shortest) {
  const char32_t first = cursor.bits << (6 * cursor.bytes);
  const char32_t last = first + (1U << (6 * cursor.bytes)) - 1;
  // Forgetting the bits early keeps thousands of characters in one state of the matcher.
  if (Next taken = take(terminal, cursor, first, last); taken && first >= shortest) {
    taken->bytes = cursor.bytes;
    if (cursor.bytes > 0) taken->phase = Phase::Utf8Tail;
    return taken;
  }
  return only_if(allows_some(terminal, cursor, std::max(first, shortest), last), cursor);
}

char32_t shortest_with(int continuations) {
  if (continuations == 1) return 0x80;
  return continuations == 2 ? 0x800 : 0x10000;
}

Next begin_character(const Terminal& terminal, Cursor cursor, std::uint8_t byte) {
  if (terminal.is_quoted) {
    if (byte < ' ') return {};
    if (byte == '"') {
      return only_if(terminal.automaton->distance(cursor.at) == 0 && cursor.count >= terminal.min,
                     {.phase = Phase::Closed});
    }
    if (byte == '\\') {
      cursor.phase = Phase::Backslash;
      return only_if(allows_some(terminal, cursor, 0, kLastCharacter), cursor);
    }
  }
  const int size = std::countl_one(byte);
  if (size == 0) return take(terminal, cursor, byte);
  if (size == 1 || size > 4) return {};
  cursor.phase = Phase::Utf8;
  cursor.bytes = size - 1;
  cursor.bits = byte & (0x7FU >> size);
  return narrow_utf8(terminal, cursor, shortest_with(cursor.bytes));
}

Next continue_character(const Terminal& terminal, Cursor cursor, std::uint8_t byte) {
  if (!utf8::is_continuation(static_cast<char>(byte))) return {};
  const char32_t shortest = cursor.bits == 0 ? shortest_with(cursor.bytes) : 0;
  --cursor.bytes;
  if (cursor.phase == Phase::Utf8Tail) {
    if (cursor.bytes == 0) cursor.phase = Phase::Between;
    return cursor;
  }
  cursor.bits = cursor.bits << 6 | (byte & 0x3F);
  return narrow_utf8(terminal, cursor, shortest);
}

Next read_escape(const Terminal& terminal, Cursor cursor, char letter) {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const std::size_t index = kLetters.find(letter);
  if (index != std::string_view::npos) return take(terminal, cursor, kMeanings[index]);
  cursor.phase = Phase::Hex;
  return only_if(letter == 'u', cursor);
}

// Reads "XXXX", or "XXXX\uXXXX" where the first is a high surrogate.
Next read_hex(const Terminal& terminal, Cursor cursor, char letter) {
  const int read = ++cursor.bytes;
  if (read == 5 || read == 6) return only_if(letter == (read == 5 ? '\\' : 'u'), cursor);
  std::uint32_t digit = 0;
  if (std::from_chars(&letter, &letter + 1, digit, 16).ec != std::errc()) return {};
  cursor.bits = cursor.bits << 4 | digit;
  const int unknown = 4 * ((read <= 4 ? 4 : 10) - read);
  const char32_t first = (cursor.bits << unknown) & 0xFFFF;
  const char32_t last = first + (1U << unknown) - 1;
  if (read > 4) {
    if (last < kLowSurrogates || first > kLastSurrogate) return {};
    const char32_t high = cursor.bits >> (16 - unknown);
    const char32_t from = join_surrogates(high, std::max(first, kLowSurrogates));
    const char32_t to = join_surrogates(high, std::min(last, kLastSurrogate));
    return unknown == 0 ? take(terminal, cursor, from)
                        : only_if(allows_some(terminal, cursor, from, to), cursor);
  }
  const char32_t first_high = std::max(first, kHighSurrogates);
  const char32_t last_high = std::min<char32_t>(last, kLowSurrogates - 1);
  if (first_high <= last_high &&
      allows_some(terminal, cursor, join_surrogates(first_high, kLowSurrogates),
                  join_surrogates(last_high, kLastSurrogate))) {
    return cursor;
  }
  return unknown == 0 ? take(terminal, cursor, first)
                      : only_if(allows_some(terminal, cursor, first, last), cursor);
}

}  // namespace

bool Terminal::is_possible() const {
  return automaton->distance(0) != kUnbounded && std::max(min, automaton->distance(0)) <= max;
}

std::optional<Cursor> Terminal::step(Cursor cursor, std::uint8_t byte) const {
  switch (cursor.phase) {
    case Phase::Between:
      return begin_character(*this, cursor, byte);
    case Phase::Utf8:
    case Phase::Utf8Tail:
      return continue_character(*this, cursor, byte);
    case Phase::Backslash:
      return read_escape(*this, cursor, static_cast<char>(byte));
    case Phase::Hex:
      return read_hex(*this, cursor, static_cast<char>(byte));
    case Phase::Closed:
      break;
  }
  return {};
}

bool Terminal::may_end(Cursor cursor) const {
  if (is_quoted) return cursor.phase == Phase::Closed;
  return cursor.phase == Phase::Between && automaton->distance(cursor.at) == 0;
}

bool Terminal::may_go_on(Cursor cursor) const {
  if (is_quoted) return cursor.phase != Phase::Closed;
  return cursor.phase != Phase::Between || !automaton->edges(cursor.at).empty();
}

std::optional<std::uint32_t> Terminal::free_room(Cursor cursor) const {
  if (!is_quoted || cursor.phase != Phase::Between || !automaton->is_open()) return {};
  // With more states, how much room there is depends on the characters.
  if (max != kUnbounded && automaton->size() > 1) return {};
  return max - cursor.count;
}

}  // namespace graft::grammar
