#pragma once

#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu {

/// The gated delta rule takes this many tokens at a time. Work within a chunk grows with it, and
/// work on the memory between chunks shrinks.
inline constexpr Index kChunkTokens = 32;

/// A fraction of the memory below this counts as none, which keeps products clear of slow subnormal
/// numbers.
inline constexpr float kForgotten = 0x1p-40F;

struct Tap {
  Row input;
  const float* weights = nullptr;
};

/// All in f32. A tile's rows have kChunkTokens values, one for each token j of a chunk. `scores`
/// is a tile with a row for each token i as a key, and below those one for each as a query.
struct DeltaKernels {
  /// In f32 whatever the compute type, since errors in a memory last.
  GemmKernels gemm;
  RowKernels row;

  /// sums = the sum of each tap's input times its weights, column by column.
  void (*sum_taps)(std::span<const Tap> taps, float* sums, Index count);
  /// sums += factors[j * step] * rows[j], for each j.
  void (*add_rows)(const float* factors, Index step, const Matrix& rows, float* sums);
  /// Sets shares[i][j] to the product of `kept` over the tokens in (j, i], or 0 if j > i, and
  /// multiplies the scores by that. A key's score with itself becomes 0.
  void (*fade_scores)(const float* kept, const Matrix& shares, const Matrix& scores);
  /// Takes `dscores` from the faded scores back to the plain ones. dlog_kept[m] is the gradient of
  /// log(kept[m]) through the scores, plus the sum of carried[j] for j < m.
  void (*fade_scores_backward)(const Matrix& shares, const Matrix& scores, const Matrix& dscores,
                               const float* carried, float* dlog_kept);
};

DeltaKernels delta_kernels(Isa isa);

}  // namespace graft::cpu
