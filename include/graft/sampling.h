#pragma once

#include <cstdint>

namespace graft {

/// How each next token is chosen: temperature, then top-k, then top-p, as in transformers.
struct SamplingOptions {
  std::int64_t max_tokens = 512;
  /// 0 takes the likeliest token.
  double temperature = 0;
  double top_p = 1;
  /// 0 for no limit.
  std::int64_t top_k = 0;
  /// An answer depends on the seed and its prompt's index, not on what runs beside it.
  std::uint64_t seed = 0;
  /// Last of all, tokens less likely than this share of the likeliest are left out.
  double min_p = 0;
};

}  // namespace graft
