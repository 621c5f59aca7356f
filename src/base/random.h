#pragma once

#include <cstdint>

namespace graft {

/// SplitMix64's finaliser: every bit of the result depends on every bit of `value`.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

inline constexpr std::uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

/// Derives an independent key, so that randomness follows from what is drawn and not from when.
constexpr std::uint64_t derive_key(std::uint64_t key, std::uint64_t part) {
  return scramble(scramble(key + kGoldenGamma) ^ part);
}

/// A small generator whose output is the same under every standard library.
class Random {
 public:
  explicit Random(std::uint64_t key) : state_(key) {}

  std::uint64_t next() { return scramble(state_ += kGoldenGamma); }

  /// Uniform in [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }

  /// Uniform in [0, bound), to within bound / 2^64.
  std::uint64_t below(std::uint64_t bound) { return next() % bound; }

 private:
  std::uint64_t state_;
};

}  // namespace graft
