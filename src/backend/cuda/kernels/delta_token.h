#pragma once

// What a token gives to a head of the gated delta rule.

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {

__device__ inline float decay_input(const DeltaRule& op, Index row, Index head) {
  return load(op.decay, row, head) + load(op.decay_bias, 0, head);
}

__device__ inline float decay_rate(const DeltaRule& op, Index head) {
  return expf(load(op.decay_log, 0, head));
}

__device__ inline float log_kept(const DeltaRule& op, Index row, Index head) {
  const float x = decay_input(op, row, head);
  return -decay_rate(op, head) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
}

__device__ inline float strength_of(const DeltaRule& op, Index row, Index head) {
  return sigmoid(load(op.strength, row, head));
}

__device__ inline float inverse_length(float squares) {
  return 1 / sqrtf(squares + DeltaRule::kEpsilon);
}

__device__ inline float query_scale(const DeltaRule& op) {
  return 1 / sqrtf(static_cast<float>(op.key_size));
}

}  // namespace graft::cuda
