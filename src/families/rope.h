#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "families/config.h"
#include "families/model_spec.h"

namespace graft {

struct RopeSpec {
  std::vector<float> frequencies;
  /// What transformers multiplies the rotated columns of both queries and keys by.
  double magnitude = 1;
  /// The model's limit, which scaling may extend.
  Index max_positions = 0;
  LongRopeSpec long_rope;
};

/// How a family's reading of the RoPE settings differs from the others'.
struct RopeRules {
  /// The default `rope_theta`.
  double theta = 10000;
  /// The default `partial_rotary_factor`. Empty if the family's code cannot leave columns out.
  std::optional<double> rotary_fraction;
  /// A default for the top-level `original_max_position_embeddings`, which wins over the settings'.
  std::optional<Index> trained_length;
  /// LongRoPE was once called "su" and "yarn".
  bool has_old_longrope_names = false;
  /// As JSON, for a config that has none.
  std::string_view default_settings;
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RopeSpec read_rope(const Config& config, const RopeRules& rules, Index head_size,
                   Index max_positions);

/// What MLA multiplies all columns of its queries and keys by: YaRN's
/// `mscale_all_dim`.
double read_whole_head_magnitude(const Config& config);

/// The RoPE of one layer type, whose settings are `parent`'s section `key`. `theta` is the default,
/// if there is one.
RopeSpec read_layer_rope(const Config& parent, std::string_view key, std::optional<double> theta,
                         Index head_size, Index max_positions);

/// For each pair of columns, the positions in which it rotates by one radian, with PyTorch's
/// rounding.
std::vector<float> rope_periods(double theta, Index columns);

}  // namespace graft
