#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace graft::utf8 {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  char32_t code = 0;
  std::uint32_t size = 0;
};

constexpr bool is_continuation(char byte) { return (static_cast<std::uint8_t>(byte) >> 6) == 2; }

/// The character that starts at byte `at` of valid text.
inline Character character_at(std::string_view text, std::size_t at) {
  const auto lead = static_cast<std::uint8_t>(text[at]);
  if (lead < 0x80) return {lead, 1};
  const std::uint32_t size = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  char32_t code = lead & (0x7FU >> size);
  for (std::uint32_t i = 1; i < size; ++i) code = code << 6 | (text[at + i] & 0x3F);
  return {code, size};
}

/// The character that ends at byte `end` of valid text.
inline Character character_before(std::string_view text, std::size_t end) {
  std::size_t at = end - 1;
  while (is_continuation(text[at])) --at;
  return character_at(text, at);
}

void append(char32_t code, std::string& text);

/// The length of the longest prefix that is UTF-8.
std::size_t valid_prefix(std::string_view bytes);

inline bool is_valid(std::string_view bytes) { return valid_prefix(bytes) == bytes.size(); }

/// How many bytes at the end begin a character that more bytes could complete.
std::size_t unfinished_suffix(std::string_view bytes);

/// Appends `bytes` with one U+FFFD for each broken sequence, as Rust and Python do.
void append_repaired(std::string_view bytes, std::string& text);

}  // namespace graft::utf8
