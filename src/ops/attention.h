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
  bool interleaved = false;
  float magnitude = 1;
  /// This many columns of each head come before those that RoPE rotates.
  Index first_col = 0;
};

/// Turns `x` in place.
void rope(Pass& pass, const Value& x, const RopeSettings& settings);

/// Multiplies each row of `x`, in place, by 1 + scale * log(1 + floor((position + 1) / period)).
void scale_by_position(Pass& pass, const Value& x, float scale, Index period);

/// Each of the `heads` of a dense `x` has two parts. Gives all first parts, of `first_size` columns
/// each, and all second parts.
std::array<Value, 2> split_heads(Pass& pass, const Value& x, Index heads, Index first_size);

/// Each of the `heads` of a dense `own`, followed by all of `shared`.
Value extend_heads(Pass& pass, const Value& own, Index heads, const Value& shared);

/// A dense matrix with a row for each head of each of its rows.
Matrix by_head(const Matrix& x, Index heads);

struct AttentionSettings {
  Index head_size = 0;
  float scale = 1;
  Index window = 0;
  float soft_cap = 0;
  /// If given, attention reads it, after storing `k` and `v` in it unless they are absent.
  const BlockKvCache* cache = nullptr;
  Index chunk = 0;
  /// Optional, [1, heads].
  Parameter sinks;
  /// Its bits must last until the backward pass.
  KeySelection selection;
};

Value attend(Pass& pass, const Value& q, const Value& k, const Value& v,
             const AttentionSettings& settings);

}  // namespace graft
