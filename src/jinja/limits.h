#pragma once

#include <cstddef>

namespace graft::jinja {

inline constexpr std::size_t kMaxSourceBytes = std::size_t{1} << 20;
/// Of blocks, of brackets, and of the operators in one chain.
inline constexpr int kMaxNesting = 200;
/// The limit of Jinja's own sandbox.
inline constexpr std::size_t kMaxRangeSize = 100'000;

/// What one rendering may use.
struct Limits {
  /// A step is one expression, one pass of a loop, one item of a list or 32 bytes of text read.
  std::size_t steps = 100'000'000;
  /// Blocks, expressions, macro calls and nested values in progress at once.
  int depth = 2'000;
  /// Of the output, and of every string.
  std::size_t text_bytes = std::size_t{64} << 20;
  std::size_t memory_bytes = std::size_t{512} << 20;
};

}  // namespace graft::jinja
