#include "base/utf8.h"

#include <algorithm>

namespace graft::utf8 {
namespace {

struct Sequence {
  /// What the lead byte announces; 0 if it cannot lead.
  std::size_t wanted = 0;
  /// The bytes that fit so far, at least one.
  std::size_t found = 1;
};

Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<std::uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {};
  Sequence sequence{2U + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0), 1};
  // The second byte's range rules out overlong forms, surrogates and codes beyond U+10FFFF.
  std::uint8_t low = 0x80;
  std::uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  for (; sequence.found < std::min(sequence.wanted, bytes.size()); ++sequence.found) {
    const auto byte = static_cast<std::uint8_t>(bytes[sequence.found]);
    if (byte < low || byte > high) break;
    low = 0x80;
    high = 0xBF;
  }
  return sequence;
}

}  // namespace

void append(char32_t code, std::string& text) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  int rest = 1 + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  text += static_cast<char>(0xFF80U >> rest | code >> (6 * rest));
  while (rest-- > 0) text += static_cast<char>(0x80U | (code >> (6 * rest) & 0x3F));
}

std::size_t valid_prefix(std::string_view bytes) {
  std::size_t at = 0;
  while (at < bytes.size()) {
    if (static_cast<std::uint8_t>(bytes[at]) < 0x80) {
      ++at;
      continue;
    }
    const Sequence sequence = first_sequence(bytes.substr(at));
    if (sequence.found != sequence.wanted) break;
    at += sequence.found;
  }
  return at;
}

std::size_t unfinished_suffix(std::string_view bytes) {
  for (std::size_t size = 1; size <= std::min<std::size_t>(3, bytes.size()); ++size) {
    const Sequence sequence = first_sequence(bytes.substr(bytes.size() - size));
    if (sequence.found == size && sequence.wanted > size) return size;
  }
  return 0;
}

void append_repaired(std::string_view bytes, std::string& text) {
  while (true) {
    const std::size_t valid = valid_prefix(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) return;
    text += kReplacement;
    bytes.remove_prefix(first_sequence(bytes).found);
  }
}

}  // namespace graft::utf8
