#pragma once

// What the plain attention kernels and those for tensor cores share. Positions count within a
// sequence.

#include <cfloat>
#include <numbers>

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// The earliest key that the query at `position` may see.
__device__ inline Index first_key(const Attention& op, Index position) {
  const Index in_window = op.window > 0 ? position - op.window + 1 : 0;
  return imax(in_window, op.chunk > 0 ? position / op.chunk * op.chunk : 0);
}

/// One past the latest query that may see the key at `position`.
__device__ inline Index end_of_queries(const Attention& op, const Span& span, Index position) {
  const Index end = op.window > 0 ? imin(span.key_count(), position + op.window) : span.key_count();
  return op.chunk > 0 ? imin(end, (position / op.chunk + 1) * op.chunk) : end;
}

__device__ inline bool is_selected(const KeySelection& selection, Index token, Index position) {
  if (selection.bits == nullptr) return true;
  const auto group = static_cast<unsigned>(position) / static_cast<unsigned>(selection.group);
  return (selection.bits[token * selection.words + group / 32] >> (group % 32) & 1) != 0;
}

/// The keys from `first` to `end` that fall to this block's split. Splits meet where pages do.
struct KeyRange {
  Index first;
  Index end;

  __device__ KeyRange(Index all_first, Index all_end, int splits) {
    const Index first_page = all_first / kPageTokens;
    const Index each = ceil_div(ceil_div(all_end, kPageTokens) - first_page, splits);
    const Index start = (first_page + each * blockIdx.z) * kPageTokens;
    first = imax(all_first, start);
    end = imin(all_end, start + each * kPageTokens);
  }
};

/// The end of a softmax whose terms, each exp(score - max), add up to `sum`.
struct SoftmaxEnd {
  /// Turns a term into its probability.
  float factor;
  float lse;

  __device__ SoftmaxEnd(float max, float sum, float sink) {
    const float largest = fmaxf(max, sink);
    const float shrink = expf(max - largest);
    const float total = fmaf(sum, shrink, expf(sink - largest));
    factor = total == 0 ? 0 : shrink / total;
    lse = largest + logf(total);
  }
};

/// A running maximum starts here, not at -infinity, so that differences from it are numbers.
inline constexpr float kNoScore = -FLT_MAX / 2;

__device__ inline float sink_of(const Attention& op, Index head) {
  return op.sinks ? load(op.sinks, 0, head) : -INFINITY;
}

__device__ inline float remainder_of(DType type, float value) {
  return value - rounded_to(type, value);
}

/// Has no columns if the operation keeps no remainder.
__device__ inline Row remainder_row(const Attention& op, Index token, Index head, Index size) {
  return op.remainder ? group_of(op.remainder, token, head, size) : Row{};
}

/// Where this block's split leaves a query's result.
struct SplitResult {
  SoftmaxEnd end;
  Row out;
  Row remainder;

  __device__ SplitResult(const AttentionWork& job, Index token, Index head, float max, float sum,
                         bool writes_lse)
      : end(max, sum, job.splits == 1 ? sink_of(job.op, head) : -INFINITY),
        out(group_of(job.out, token, head * job.splits + blockIdx.z, job.heads.value_size)),
        remainder(job.splits == 1 ? remainder_row(job.op, token, head, job.heads.value_size)
                                  : Row{}) {
    if (writes_lse && job.lse) {
      store(job.lse, token, head * job.splits + blockIdx.z, end.lse);
    }
  }
};

}  // namespace graft::cuda
