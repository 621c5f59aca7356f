#pragma once

// The part of catalog.h for the gated delta rule and the convolution before it.

#include "backend/delta_layout.h"

namespace graft::cuda {

inline constexpr int kLargestDeltaHead = 256;

/// Token by token, this many lanes share a column of the memory.
inline constexpr int kDeltaLanes = 8;
inline constexpr int kDeltaThreads = 128;

inline constexpr DeltaLayout kTunedDelta{true, DeltaLayout::kTunedSize / DeltaLayout::kSide,
                                         DeltaLayout::kTunedSize / DeltaLayout::kSide};
/// Two chunks: a sweep works on one while the next arrives.
inline constexpr int kDeltaSweepBytes = 2 * (kTunedDelta.keys_bytes() + DeltaLayout::kTermsBytes);
/// What the other chunked kernels share.
inline constexpr int kDeltaBoardBytes = 6 << 10;

/// A thread convolves a run of channels for this many tokens.
inline constexpr int kConvolvedRows = 4;

/// All f32, with a row for each token.
struct DeltaSteps {
  DeltaRule op;
  Matrix q;  // of unit length, and the queries then scaled
  Matrix k;
  Matrix kept;  // [tokens, heads]
  Matrix strength;
};

/// Each matrix has a row for each head, or key head, with a record for each chunk.
struct DeltaChunks {
  DeltaRule op;
  DeltaLayout layout;
  Matrix keys;
  Matrix terms;
  Matrix transposed_terms;  // for the backward pass alone
};

struct DeltaGradient {
  DeltaRuleBackward op;
  DeltaChunks chunks;
  Matrix errors;
  Matrix derrors;
  Matrix dout;
  /// A record for each snapshot.
  Matrix memories;
  Matrix dmemories;
  /// The gradients at the unit queries and keys, summed over a key head's value heads.
  Matrix sums;
  /// [tokens, heads], f32: each token's parts of the gradients of decay_log and decay_bias.
  Matrix dlog;
  Matrix dbias;
};

// clang-format off
#define GRAFT_DELTA_KERNELS(X) \
  X(delta_step_inputs, DeltaSteps) \
  X(delta_steps_128, DeltaSteps) X(delta_steps_any, DeltaSteps) \
  X(delta_prepare_128, DeltaChunks) X(delta_prepare_any, DeltaChunks) \
  X(delta_forward_128, DeltaChunks) X(delta_forward_any, DeltaChunks) \
  X(delta_errors_128, DeltaGradient) X(delta_errors_any, DeltaGradient) \
  X(delta_reverse_128, DeltaGradient) X(delta_reverse_any, DeltaGradient) \
  X(delta_gradients_128, DeltaGradient) X(delta_gradients_any, DeltaGradient)
// clang-format on

}  // namespace graft::cuda
