#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "weights/model_weights.h"

// Samples of a model's weights that do not depend on how its files arrange them. A matrix is read
// in square tiles along a diagonal, so each row and each column is met, whichever way it is stored.
// Stored identities hold what this computes: any change to it needs a new version of them.
namespace graft {

/// The rounding error of a type, as a fraction of the size of normally distributed weights.
double rounding_error(DType type);
DType coarsest_type(std::span<const StoredTensor> tensors);

/// A weight, a bias, or a range of tokens' rows.
struct SampledPart {
  static constexpr Index kTile = 32;

  ModuleId module = 0;
  bool is_bias = false;
  /// Its size follows the vocabulary's.
  bool per_token = false;
  Index first_row = 0;
  /// Of each expert, if there are any. Rows are outputs, or an embedding's tokens.
  Index rows = 0;
  Index cols = 0;
  /// So many diagonals are read, and of their tiles one in `stride`.
  Index diagonals = 1;
  Index stride = 1;
  /// A hash of its place and shape.
  std::uint32_t key = 0;
  /// About how many values are read.
  Index values = 0;
};

std::vector<SampledPart> sampled_parts(const ModelWeights& model);

struct WeightSample {
  std::uint32_t key = 0;
  /// Of the values rounded to F32, F16 and BF16, by DType.
  std::array<std::uint32_t, 3> hashes{};
  /// The root of the sum of their squares. It is raised where outliers make blocks coarser.
  float size = 0;
  /// Sums of the values under random signs, in units of `step`. Those of two tensors are about as
  /// far apart as the sampled values themselves.
  float step = 0;
  std::array<std::int16_t, 17> sums{};
  /// The quantised type, or else the float type of fewest digits that holds the values.
  DType type = DType::F32;
  std::uint8_t unused = 0;
};

std::vector<WeightSample> sample_weights(const ModelWeights& model);

}  // namespace graft
