#pragma once

// The edges of work that is split among the ranks of a tensor group. Between them each rank has a
// partial sum of every value's gradient, and so of the gradient of any weight that several hold.
// For a rank that is alone they do nothing.

#include "ops/ops.h"

namespace graft {

/// Marks `x` as the input of split work, so that its gradient is summed. Call it before any reader.
Value enter_shards(Pass& pass, const Value& x);

/// Replaces each rank's partial sum of a value by the sum of all.
Value sum_partials(Pass& pass, const Value& partial);

/// Zeros that split work adds its partial sum to, in place of `sum`. They lie in scratch memory.
Residual begin_partial_sum(Pass& pass, const Residual& sum);
/// Adds all ranks' partial sums to `sum`.
void add_partial_sums(Pass& pass, const Residual& partial, Residual& sum);

/// Some columns of a value that every rank has whole.
Value own_columns(Pass& pass, const Value& x, Range columns);

/// Ids as this rank's part of the vocabulary numbers them.
struct OwnIds {
  /// `foreign` for another rank's.
  Indices ids;
  /// [ids, 1]: 1 for its own, and 0 for the others. Absent for a rank that is alone.
  Matrix mask;
};
OwnIds own_ids(Pass& pass, Indices all, std::int32_t foreign, std::vector<std::int32_t>& memory);

/// Turns each rank's running softmax over its part of the vocabulary into that over all of it. A
/// `mixture` follows the new maximum, and stays a partial sum.
void join_softmaxes(Pass& pass, const Matrix& state, const Matrix& mixture);

}  // namespace graft
