#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace graft {

/// XXH3, which is stable across releases and machines. Chain calls through `seed`.
std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed = 0);

inline std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  return hash_bytes(std::as_bytes(std::span(text)), seed);
}

/// XXH3's 128 bits, high byte first. It finds damage at the speed of memory, but not forgery.
using Checksum = std::array<std::uint8_t, 16>;

class Checksummer {
 public:
  Checksummer();

  void add(std::span<const std::byte> bytes);
  /// Of all that was added since the last call.
  Checksum finish();

 private:
  std::shared_ptr<void> state_;
};

/// SHA-256, for contents that must not pass for one another.
using Digest = std::array<std::uint8_t, 32>;

class Sha256 {
 public:
  Sha256();

  void add(std::span<const std::byte> bytes);
  template <class Number>
  void add_value(Number value) {
    add(std::as_bytes(std::span(&value, 1)));
  }
  /// Its length in 8 bytes and then its bytes, so that no two lists of texts add the same.
  void add_text(std::string_view text);
  Digest finish();

 private:
  std::shared_ptr<void> context_;
};

/// In lower case.
std::string to_hex(std::span<const std::uint8_t> bytes);
/// Nothing unless it is pairs of hexadecimal digits.
std::optional<std::vector<std::uint8_t>> from_hex(std::string_view text);

}  // namespace graft
