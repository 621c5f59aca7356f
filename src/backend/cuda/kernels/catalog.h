#pragma once

// Every kernel, and the one argument that it takes. Most take an operation as it is, with its spans
// and scales moved to the device. Both the host and the kernels include this.

#include "backend/cuda/kernels/attention_catalog.h"
#include "backend/cuda/kernels/delta_catalog.h"
#include "backend/cuda/kernels/serving_catalog.h"
#include "backend/experts.h"
#include "backend/recurrence.h"
#include "backend/selection.h"
#include "backend/streams.h"

namespace graft::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kSmallTeam = 8;
/// Most kernels' blocks have at most this many.
inline constexpr int kBlockThreads = 256;
/// The values that a thread moves at once: 16 bytes of bf16.
inline constexpr int kRun = 8;
/// What every chip from sm_80 on gives a block that asks.
inline constexpr int kMaxSharedBytes = 98 << 10;

struct RowCopy {
  Copy op;
  /// If rows are written more than once: the first step for each, and each step's next, or -1.
  Indices firsts;
  Indices next;
};

struct Stacking {
  std::span<const Matrix> from;
  Matrix to;
};

/// Bit for bit, since they may be integers.
struct WordCopy {
  std::span<const float> from;
  float* to = nullptr;
};

/// partials[i] = the sum of from * times over the i-th run of `rows_each` rows.
struct ColumnPartials {
  Matrix from;
  Matrix times;  // optional
  Index rows_each = 0;
  Matrix partials;
};

/// sums += the sum of the rows of `partials`, each of which has all of its values.
struct PartialSums {
  Matrix partials;
  Matrix sums;
  bool accumulate = true;
};

struct SquarePartials {
  Matrix values;
  Matrix partials;  // [blocks, 1]
};

/// Update, with what the host works out in double precision.
struct UpdateStep {
  Update op;
  float rate = 0;
  float decay = 0;
  float first_share = 0;  // 1 - beta
  float second_share = 0;
  float first_correction = 0;  // 1 / (1 - beta^step)
  float second_correction = 0;
  float epsilon = 0;
};

/// The shared memory of a Panel, in either layout.
constexpr int panel_bytes(int size, int steps, int element_bytes) {
  return size * steps * element_bytes + 16 * std::max(size, steps);
}

/// A block's part of a GEMM is this many rows and columns.
inline constexpr int kTile = 128;
inline constexpr int kTileSharedBytes = 4 * panel_bytes(kTile, 64, 2);
/// A team sums a column for this many rows.
inline constexpr int kFewRows = 4;

/// The output is row-major, and the factors are floats.
struct TileGemm {
  Gemm gemm;
  Matrix addend;  // optional, f32
};

/// GEMMs in bf16 of one term and few columns.
struct ThinGemms {
  static constexpr int kRows = 128;
  static constexpr int kMaxCols = 64;
  static constexpr int kSteps = 128;
  static constexpr int kSharedBytes =
      panel_bytes(kRows, kSteps, 2) + panel_bytes(kMaxCols, kSteps, 2);

  struct Item {
    Matrix a;
    Matrix b;
    Matrix out;
    float alpha = 1;
    bool accumulate = false;  // only in f32
    /// Each tile has a block for each split of its sum.
    int blocks = 0;
    int splits = 1;
    int steps_each = 0;
    /// With several splits: room for each block's sums, and a zero for each warp of a tile.
    float* partials = nullptr;
    unsigned* counts = nullptr;
  };

  std::array<Item, 8> items;
};

/// Small row-major matrices of floats, each to another type.
struct FactorCopies {
  struct Pair {
    Matrix from;
    Matrix to;
  };

  std::array<Pair, Gemm::kMaxTerms> pairs;
};

struct GroupedTerm {
  Matrix a;                   // [rows, k]
  const Matrix* b = nullptr;  // [k, n] for each expert
};

/// A GEMM in which each expert's rows meet its own right factors.
struct GroupedGemm {
  Integers starts;
  Matrix out;
  std::array<GroupedTerm, 3> terms;
  int term_count = 0;
  float alpha = 1;
  Matrix bias;  // optional, [experts, n]
};

/// out[expert] += left' right, over the expert's rows. The outputs are row-major.
struct GroupedGradient {
  Integers starts;
  Matrix left;
  Matrix right;
  const Matrix* out = nullptr;
};

struct GroupedSums {
  Integers starts;
  Matrix from;
  Matrix sums;  // [experts, cols], added to
};

struct ExpertGating {
  ExpertGate gate;
  Matrix wide;
  Matrix gated;
  Matrix dgated;  // for the backward pass, with dwide
  Matrix dwide;
};

struct RouteGradient {
  RouteBackward op;
  Matrix dscales;  // optional, [tokens, experts]: each token's part
};

struct Tally {
  TallyBalance op;
  Matrix counts;  // both [tokens, experts]
  Matrix probs;
};

/// sums[span] += the sum of its rows.
struct SpanSums {
  std::span<const Span> spans;
  Matrix from;
  Matrix sums;
};

struct ConvolutionGradient {
  ConvolutionBackward op;
  Matrix dsums;  // [tokens, channels], f32: the gradient before the function
  Index rows_each = 0;
  Matrix partials;  // [runs of rows_each rows, channels * taps]
};

struct GroupChoice {
  SelectGroups op;
  Index first_row = 0;
  Matrix scores;  // [rows of this launch, groups], f32
};

// clang-format off
#define GRAFT_CUDA_KERNELS(X) \
  X(copy, RowCopy) X(copy_quantized, RowCopy) \
  X(stack, Stacking) X(dequantize, Stacking) X(copy_words, WordCopy) \
  X(fill, Fill) X(activate, Activation) X(activate_backward, ActivationBackward) \
  X(drop_out, Dropout) X(rope_table, RopeTable) X(rope, Rope) X(update, UpdateStep) \
  X(column_partials, ColumnPartials) X(add_partials, PartialSums) \
  X(square_partials, SquarePartials) X(span_sums, SpanSums) X(grouped_sums, GroupedSums) \
  X(norm, Norm) X(norm_backward, NormBackward) \
  X(fold_logits, FoldLogits) X(finish_logprobs, FinishLogprobs) X(logit_gradient, LogitGradient) \
  X(tiles_bf16, TileGemm) X(tiles_f32, TileGemm) \
  X(grouped_tiles_bf16, GroupedGemm) X(grouped_tiles_f32, GroupedGemm) \
  X(grouped_tiles_quantized, GroupedGemm) \
  X(grouped_gradient_bf16, GroupedGradient) X(grouped_gradient_f32, GroupedGradient) \
  X(few_rows, Gemm) X(grouped_few_rows, GroupedGemm) \
  X(thin_gemms, ThinGemms) X(round_factors, FactorCopies) \
  GRAFT_ATTENTION_KERNELS(X) \
  X(route, Route) X(route_backward, RouteGradient) X(tally, Tally) \
  X(balance_gradient, BalanceGradient) X(dispatch, Dispatch) X(gate_experts, ExpertGating) \
  X(combine, Combine) X(combine_gradient_serial, CombineGradient) \
  X(combine_gradient_plane, CombineGradient) \
  X(convolve, Convolution) X(keep_past_inputs, Convolution) \
  X(convolution_slopes, ConvolutionGradient) X(convolution_input_gradient, ConvolutionGradient) \
  X(convolution_weight_partials, ConvolutionGradient) \
  GRAFT_DELTA_KERNELS(X) GRAFT_SERVING_KERNELS(X) \
  X(pool_keys, PoolKeys) X(score_groups, GroupChoice) X(choose_groups, GroupChoice) \
  X(mix_streams, MixStreams) X(mix_streams_backward, MixStreamsBackward) \
  X(write_streams, WriteStreams) X(write_streams_backward, WriteStreamsBackward) \
  X(gate_values, GateValues) X(gate_values_backward, GateValuesBackward) \
  GRAFT_HOPPER_KERNELS(X)
// clang-format on

enum class KernelId : std::uint8_t {
#define GRAFT_KERNEL_ID(name, Argument) name,
  GRAFT_CUDA_KERNELS(GRAFT_KERNEL_ID)
#undef GRAFT_KERNEL_ID
};

constexpr bool needs_hopper(KernelId id) { return id >= KernelId::hopper_matmul_by_columns; }
constexpr int shared_limit(KernelId id) {
  return needs_hopper(id) ? kHopperSharedBytes : kMaxSharedBytes;
}

template <class Taken>
struct Kernel {
  using Argument = Taken;
  KernelId id;
};

namespace kernel {
#define GRAFT_KERNEL_NAME(name, Argument) inline constexpr Kernel<Argument> name{KernelId::name};
GRAFT_CUDA_KERNELS(GRAFT_KERNEL_NAME)
#undef GRAFT_KERNEL_NAME
}  // namespace kernel

constexpr Kernel<RowCopy> copy_kernel(const Matrix& from) {
  return is_quantized(from.type) ? kernel::copy_quantized : kernel::copy;
}

/// Work that comes in runs of unequal length is cut into tiles that stay within their run. Run
/// `index`, which begins at `first`, has those from this number on. Some numbers are left over, but
/// any block finds its run by bisection, with no table.
constexpr Index first_tile(Index first, Index index, Index tile) { return first / tile + index; }

}  // namespace graft::cuda
