#pragma once

#include "base/function_ref.h"
#include "ops/ops.h"

namespace graft {

/// The cosines and sines for the batch's positions, with the frequencies that each sequence has by
/// its length. All sets are of one size.
Matrix rope_table(Pass& pass, FunctionRef<std::span<const float>(Index length)> frequencies);

struct RopeSettings {
  Matrix table;
  Index head_size = 0;
  bool neighbour_pairs = false;
  float magnitude = 1;
};

/// Turns `x` in place.
void rope(Pass& pass, const Value& x, const RopeSettings& settings);

struct AttentionSettings {
  Index head_size = 0;
  float scale = 1;
  Index window = 0;
  float soft_cap = 0;
  /// If given, attention reads it, after storing `k` and `v` in it unless they are absent.
  const BlockCache* cache = nullptr;
};

Value attend(Pass& pass, const Value& q, const Value& k, const Value& v,
             const AttentionSettings& settings);

}  // namespace graft
