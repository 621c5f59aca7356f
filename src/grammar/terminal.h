#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>

#include "grammar/automaton.h"

namespace graft::grammar {

/// How far a rule has been read. Rules other than terminals use only `at`.
struct Cursor {
  enum class Phase : std::uint8_t {
    Between,
    Utf8,
    /// Within a character whose other bytes cannot change the edge, which is already taken.
    Utf8Tail,
    Backslash,
    Hex,
    Closed
  };

  /// The automaton's state.
  std::uint32_t at = 0;
  /// Characters read, for as long as that matters.
  std::uint32_t count = 0;
  /// What is known of an unfinished character.
  std::uint32_t bits = 0;
  Phase phase = Phase::Between;
  /// In UTF-8, the bytes to come. In an escape, those read after the first "\u".
  std::uint8_t bytes = 0;

  auto operator<=>(const Cursor&) const = default;
};

/// The texts of an automaton, read byte by byte. A byte is taken only if the text can still end.
struct Terminal {
  std::shared_ptr<const Automaton> automaton;
  /// Spelt as in a JSON string, with the closing quote but not the opening one.
  bool is_quoted = false;
  /// In characters. Unless the automaton takes any text, it must itself see to `min`.
  std::uint32_t min = 0;
  std::uint32_t max = kUnbounded;

  bool is_possible() const;
  std::optional<Cursor> step(Cursor cursor, std::uint8_t byte) const;
  bool may_end(Cursor cursor) const;
  bool may_go_on(Cursor cursor) const;
  /// Within a string that takes any characters, how many more fit.
  std::optional<std::uint32_t> free_room(Cursor cursor) const;
};

}  // namespace graft::grammar
