#pragma once

#include <array>
#include <cstdint>

namespace graft {

/// Byte-level vocabularies spell each byte as a visible character: the visible bytes of Latin-1 as
/// themselves, and the other 68, in order, from U+0100.
inline constexpr auto kLetterOfByte = [] {
  std::array<char16_t, 256> letters{};
  char16_t next = 0x100;
  for (char16_t byte = 0; byte < 256; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = is_visible ? byte : next++;
  }
  return letters;
}();

/// The inverse, with -1 for characters outside the alphabet.
inline constexpr auto kByteOfLetter = [] {
  std::array<std::int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  for (std::int16_t byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace graft
