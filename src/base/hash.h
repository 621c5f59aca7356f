#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace graft {

/// XXH3, which is stable across releases and machines. Chain calls through `seed`.
std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed = 0);

inline std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  return hash_bytes(std::as_bytes(std::span(text)), seed);
}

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
  Digest finish();

 private:
  std::shared_ptr<void> context_;
};

}  // namespace graft
