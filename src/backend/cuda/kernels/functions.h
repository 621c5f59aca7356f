#pragma once

#include "backend/cuda/kernels/values.h"

namespace graft::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ inline float soft_capped(float x, float cap) {
  return cap == 0 ? x : cap * tanhf(x / cap);
}

/// See soft_cap_slope.
__device__ inline float cap_slope(float capped, float cap) {
  return cap == 0 ? 1 : 1 - (capped / cap) * (capped / cap);
}

struct Point {
  float value;
  float slope;
};

/// x sigmoid(inner), where `inner` has the slope `steepness`.
__device__ inline Point gated(float x, float inner, float steepness) {
  const float open = sigmoid(inner);
  const float bend = open * (1 - open);
  return {x * open, bend == 0 ? open + 0 * x : fmaf(x * steepness, bend, open)};
}

/// Not for SoftCap.
__device__ inline Point evaluate(Nonlinearity function, float x) {
  if (function == Nonlinearity::Silu) return gated(x, x, 1);
  if (function == Nonlinearity::Sigmoid) return {sigmoid(x), sigmoid(x) * (1 - sigmoid(x))};
  // (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits where tanh nears -1.
  constexpr float kFactor = 1.5957691216057308F;
  constexpr float kCubic = 0.044715F;
  return gated(x, kFactor * x * fmaf(kCubic * x, x, 1), kFactor * fmaf(3 * kCubic * x, x, 1));
}

}  // namespace graft::cuda
