#pragma once

// The delta rule runs token by token, with a head's memory in registers. A column of the memory
// needs no other column. Once each token's error is known, a row needs no other row either.

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {

/// One row or column of a head's memory, or of its gradient, shared by kDeltaLanes lanes. Each has
/// up to `Share` values.
template <int Share>
class Line {
 public:
  __device__ explicit Line(Index size) : size_(static_cast<int>(size)) {}

  /// `stride` values apart.
  static __device__ Line read(const float* first, Index size, Index stride = 1) {
    Line line(size);
    line.for_values([&](int i, int place) { line.values_[i] = first[place * stride]; });
    return line;
  }

  static __device__ Line read(const Row& row) {
    Line line(row.count);
    line.for_values([&](int i, int place) { line.values_[i] = row[place]; });
    return line;
  }

  __device__ void write(float* first, Index stride) const {
    for_values([&](int i, int place) { first[place * stride] = values_[i]; });
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < Share; ++i) values_[i] *= factor;
  }

  __device__ void add(float factor, const Line& other) {
#pragma unroll
    for (int i = 0; i < Share; ++i) values_[i] = fmaf(factor, other.values_[i], values_[i]);
  }

  /// All lanes of the warp take part.
  __device__ float dot(const Line& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Share; ++i) sum = fmaf(values_[i], other.values_[i], sum);
    return warp_sum<kDeltaLanes>(sum);
  }

 private:
  template <class Body>
  __device__ void for_values(const Body& body) const {
#pragma unroll
    for (int i = 0; i < Share; ++i) {
      const int place = i * kDeltaLanes + lane() % kDeltaLanes;
      if (place < size_) body(i, place);
    }
  }

  int size_;
  std::array<float, Share> values_{};
};

/// Which of a head's `count` lines this thread has a share of. blockIdx.y is the head.
struct LinePlace {
  /// Lanes beyond the last line repeat it, since their warp needs them.
  Index number;
  bool is_real;
  /// One lane for each line.
  bool writes;
  bool warp_is_idle;

  __device__ explicit LinePlace(Index count) {
    const Index own = (Index{blockIdx.z} * kDeltaThreads + thread()) / kDeltaLanes;
    number = least(own, count - 1);
    is_real = own < count;
    writes = is_real && lane() % kDeltaLanes == 0;
    warp_is_idle = own - lane() / kDeltaLanes >= count;
  }
};

/// Calls `body.operator()<Share>()` with enough for lines of `size` values.
template <class Body>
__device__ inline void with_share(Index size, const Body& body) {
  if (size <= kLargestDeltaHead / 2)
    return body.template operator()<kLargestDeltaHead / 2 / kDeltaLanes>();
  body.template operator()<kLargestDeltaHead / kDeltaLanes>();
}

/// Asks for a head's values of a token that comes soon, so that its turn need not wait for memory.
__device__ inline void prefetch_head(const Matrix& m, Index row, Index head, Index size) {
  const Index col = Index{lane()} * kRun;
  if (row >= 0 && row < m.rows && col < size) prefetch(m.at(row, head * size + col));
}

inline constexpr int kTokensAhead = 4;

__device__ inline float decay_input(const DeltaRule& op, Index row, Index head) {
  return load(op.decay, row, head) + load(op.decay_bias, 0, head);
}

__device__ inline float log_kept(const DeltaRule& op, Index row, Index head) {
  const float x = decay_input(op, row, head);
  return -expf(load(op.decay_log, 0, head)) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
}

__device__ inline float inverse_length(const Row& x) {
  return 1 / sqrtf(team_dot(x, x) + DeltaRule::kEpsilon);
}

__device__ inline float query_scale(const DeltaRule& op) {
  return 1 / sqrtf(static_cast<float>(op.key_size));
}

}  // namespace graft::cuda
