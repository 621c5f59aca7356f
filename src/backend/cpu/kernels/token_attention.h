#pragma once

// Attention of one token. It has too few queries to fill a vector, so all its heads meet a tile of
// keys together, and the KV cache is read once, in the order of its addresses.

#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu {

struct TokenAttentionKernels {
  /// scores[head, key] = q[head] . keys[key, its KV head]. `q` is f32, and a row of `scores` has
  /// room for kPageTokens.
  void (*score)(const Matrix& q, const Matrix& keys, const Matrix& scores);
  /// One step of a head's running softmax: turns the scores of the keys whose bits are `seen` into
  /// weights, and the others into 0. Gives the factor for what was summed before.
  float (*fold)(float* scores, std::uint64_t seen, float scale, float& max, float& total);
  /// sums[head] += weights[head, key] * values[key, its KV head], over the keys.
  void (*add_values)(const Matrix& weights, const Matrix& values, const Matrix& sums);
};

TokenAttentionKernels token_attention_kernels(Isa isa);

}  // namespace graft::cpu
