#pragma once

// The part of catalog.h for the delta rule.

#include "backend/recurrence.h"

namespace graft::cuda {

/// This many lanes share a row or a column of the delta rule's memory.
inline constexpr int kDeltaLanes = 8;
inline constexpr int kDeltaThreads = 128;
inline constexpr int kLargestDeltaHead = 256;

/// All f32, with a row for each token.
struct DeltaWork {
  DeltaRule op;
  Matrix q;  // of unit length, and the queries then scaled
  Matrix k;
  Matrix kept;  // [tokens, heads]
  Matrix strength;
  /// If given, as v: it gets v - k S, and nothing else is written.
  Matrix errors;
};

struct DeltaGradient {
  DeltaRuleBackward op;
  DeltaWork work;
  Matrix derrors;  // as v
  /// [tokens, heads * key_size]: what the queries and keys get through what they read of earlier
  /// tokens, and the keys through what they write for later ones.
  Matrix dq;
  Matrix dk_read;
  Matrix dk_written;
  /// In the snapshots' rows, [.., heads * key_size]: each row of a snapshot times its gradient.
  Matrix anchors;
  /// [tokens, heads]: how much a token adds to the gradient of log(kept) of the one after it. Then
  /// its parts of the gradients of decay_log, and of decay_bias.
  Matrix steps;
  Matrix dbias;
};

// clang-format off
#define GRAFT_DELTA_KERNELS(X) \
  X(delta_prepare, DeltaWork) X(delta_columns, DeltaWork) X(delta_columns_backward, DeltaGradient) \
  X(delta_rows, DeltaGradient) X(delta_rows_backward, DeltaGradient) \
  X(delta_tokens, DeltaGradient) X(delta_decays, DeltaGradient) X(delta_keys, DeltaGradient)
// clang-format on

}  // namespace graft::cuda
