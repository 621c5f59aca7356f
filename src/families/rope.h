#pragma once

#include <vector>

#include "families/config.h"

namespace graft {

struct RopeSpec {
  std::vector<float> frequencies;
  /// What transformers multiplies both the queries and the keys by.
  double magnitude = 1;
  /// The model's limit, which scaling may extend.
  Index max_positions = 0;
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RopeSpec read_rope(const Config& config, Index head_size, Index max_positions);

}  // namespace graft
