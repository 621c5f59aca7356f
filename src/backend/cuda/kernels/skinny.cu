// The matmuls of decode, on the tensor cores. Each weight is read once for up to kBlockRows rows,
// and is decoded in registers. The weights are the instruction's left factor, so that it takes as
// few as eight rows of activations.

#include "backend/cuda/kernels/weight_strip.h"

namespace graft::cuda {
namespace {

constexpr int kWarpColumns = SkinnyWork::kWarpColumns;
constexpr int kMmaRows = SkinnyWork::kFewRows;
constexpr int kBlockRows = SkinnyWork::kBlockRows;
constexpr int kBlockColumns = SkinnyWork::kBlockColumns;
constexpr int kPieceRuns = kPiece / kRun;
static_assert(kBlockColumns == kBlockThreads / kWarp * kWarpColumns);

/// Where value `i` of a lane's sums belongs.
__device__ inline int sum_row(int i) { return lane() % 4 * 2 + i % 2; }
__device__ inline int sum_col(int i) { return lane() / 4 + i / 2 * 8; }

/// The GEMM that has tile blockIdx.x, and the tile's first column in it.
struct ColumnTile {
  const SkinnyGemm& gemm;
  Index first;
};

__device__ inline ColumnTile column_tile(const SkinnyWork& job, int width) {
  Index first = Index{blockIdx.x} * width;
  int i = 0;
  for (; first >= job.gemms[i].out.cols; ++i) first -= round_up(job.gemms[i].out.cols, width);
  return {job.gemms[i], first};
}

__device__ inline float lora_sum(const Term& lora, Index row, Index col) {
  const auto& [u, b, low_precision] = lora;
  float sum = 0;
  for (Index i = 0; i < u.cols; i += kRun) {
    const Run stored = row_of(b.transposed(), col).run(i);
    const Run weights = make_run([&](int j) { return rounded_to(DType::BF16, stored[j]); });
    sum = add_products(sum, row_of(u, row).run(i), weights);
  }
  return sum;
}

/// A warp's partial sums of a strip. It reads the activations where they lie.
__device__ inline Sums sum_few_rows(const Term& layer, Index first_col) {
  const Matrix& x = layer.a;
  // Nobody reads the sums of the rows past the end.
  const auto* own_row =
      reinterpret_cast<const uint4*>(x.at(imin(lane() / 4, x.rows - 1), first_of_piece(0)));
  Sums sums{};
  with_strip(layer.b, first_col, shared_memory(), [&](auto strip) GRAFT_INLINE {
    using Runs = std::array<uint4, kPieceRuns>;
    const auto read = [&](int step) GRAFT_INLINE {
      Runs runs{};
      if (!strip.has_piece(step)) return runs;
#pragma unroll
      for (int i = 0; i < kPieceRuns; ++i) runs[i] = own_row[step * (SkinnyWork::kStep / kRun) + i];
      return runs;
    };
    share_steps(strip, read,
                [&](int /*step*/, const Runs& runs, const PiecePair& weights) GRAFT_INLINE {
#pragma unroll
                  for (int i = 0; i < kPieceRuns; ++i) multiply_run(sums, weights, i, runs[i]);
                });
  });
  return sums;
}

/// Adds up the warps' partial sums, with a thread for each output.
__device__ inline void write_few_rows(const SkinnyGemm& gemm, Index first_col, const Sums& sums) {
  __shared__ float partials[kBlockThreads / kWarp][kMmaRows * kWarpColumns];
#pragma unroll
  for (int i = 0; i < 4; ++i) partials[warp()][sum_row(i) * kWarpColumns + sum_col(i)] = sums[i];
  const int row = thread() / kWarpColumns;
  const Index col = first_col + thread() % kWarpColumns;
  const bool writes = row < gemm.out.rows && col < gemm.out.cols;
  float sum = writes ? lora_sum(gemm.lora, row, col) : 0;
  const float bias = writes && gemm.bias ? load(gemm.bias, 0, col) : 0;
  __syncthreads();
  if (!writes) return;
  for (int i = 0; i < team_size() / kWarp; ++i) sum += partials[i][thread()];
  store(gemm.out, row, col, fmaf(gemm.alpha, sum, bias), gemm.accumulate);
}

/// Two steps of a block's activations in shared memory, in whole pairs of kMmaRows rows.
class Activations {
 public:
  static constexpr int kGroupRows = 2 * kMmaRows;

  __device__ explicit Activations(const Matrix& x)
      : rows(static_cast<int>(round_up(x.rows, kGroupRows))),
        own_(reinterpret_cast<const std::uint16_t*>(x.data) +
             (thread() / kAcross * x.row_stride + thread() % kAcross * kRun)),
        row_stride_(static_cast<int>(x.row_stride)),
        rows_left_(static_cast<int>(x.rows) - thread() / kAcross),
        cols_left_(static_cast<int>(x.cols) - thread() % kAcross * kRun) {}

  __device__ std::byte* end() const { return reinterpret_cast<std::byte*>(lines(2)); }

  __device__ void fetch(int step) const {
    const int col = step * SkinnyWork::kStep;
    uint4* to = lines(step & 1) + place(thread() / kAcross, thread() % kAcross);
#pragma unroll
    for (int row = 0; row < kBlockRows; row += kGroupRows) {
      if (row >= rows) break;
      start_copy(to + row * kAcross, own_ + (row * row_stride_ + col),
                 row < rows_left_ && col < cols_left_);
    }
  }

  /// Of this lane's piece, in its row of those from `first_row` on.
  __device__ uint4 run(int step, int first_row, int part) const {
    return lines(step & 1)[first_row * kAcross + place(lane() / 4, lane() % 4 * kPieceRuns + part)];
  }

  const int rows;

 private:
  static constexpr int kAcross = SkinnyWork::kStep / kRun;
  static_assert(kBlockThreads == kAcross * kGroupRows);

  __device__ uint4* lines(int slot) const {
    return reinterpret_cast<uint4*>(shared_memory()) + slot * rows * kAcross;
  }

  /// Swizzled, so that eight lanes which read together meet different banks.
  static __device__ int place(int row, int run) {
    return row * kAcross + (run ^ (run / 8 + row % 2 * 2));
  }

  const std::uint16_t* own_;
  int row_stride_;
  int rows_left_;
  int cols_left_;
};

/// Adds split blockIdx.y of a strip's sums.
template <class Strip>
__device__ inline void add_split(std::array<Sums, kBlockRows / kMmaRows>& sums, Strip& strip,
                                 const Activations& x, int splits) {
  constexpr int kSteps = Strip::kStageSteps;
  const int first_stage = strip.stages() * static_cast<int>(blockIdx.y) / splits;
  const int end_stage = strip.stages() * static_cast<int>(blockIdx.y + 1) / splits;
  const auto end = static_cast<int>(imin(end_stage * kSteps, strip.steps()));
  strip.fetch(first_stage, first_stage & 1);
  x.fetch(first_stage * kSteps);
  strip.prepare();
#pragma unroll 1
  for (int step = first_stage * kSteps; step < end; ++step) {
    const std::array scales = strip.scales(step);
    const int stage = step / kSteps;
    finish_copies();
    __syncthreads();
    if (step + 1 < end) x.fetch(step + 1);
    if (step % kSteps == 0 && stage + 1 < end_stage) strip.fetch(stage + 1, ~stage & 1);
    const PiecePair weights = strip.decode(stage, step % kSteps, stage & 1, scales);
#pragma unroll
    for (int tile = 0; tile < kBlockRows / kMmaRows; tile += 2) {
      if (tile * kMmaRows >= x.rows) break;
#pragma unroll
      for (int i = 0; i < 2 * kPieceRuns; ++i) {
        multiply_run(sums[tile + i % 2], weights, i / 2,
                     x.run(step, (tile + i % 2) * kMmaRows, i / 2));
      }
    }
  }
}

}  // namespace

// At least kMmaRows * kWarpColumns threads.
GRAFT_KERNEL_WITH(skinny_few_rows, kBlockThreads, 2) {
  const auto [gemm, first_col] = column_tile(job, kWarpColumns);
  if (gemm.accumulate && thread() < gemm.out.rows) prefetch(gemm.out.at(thread(), first_col));
  write_few_rows(gemm, first_col, sum_few_rows(gemm.layer, first_col));
}

// A block for each row, which works if that is the first of kMmaRows rows of its expert.
GRAFT_KERNEL_WITH(grouped_skinny, kBlockThreads, 2) {
  const Index first = blockIdx.y;
  const Index expert =
      last_at_most(std::ssize(job.starts) - 1, first, [&](Index i) { return job.starts[i]; });
  const Index rows = imin(kMmaRows, job.starts[expert + 1] - first);
  if (rows <= 0 || (first - job.starts[expert]) % kMmaRows != 0) return;
  const auto term = [&](int i) {
    return i < job.term_count ? Term{job.terms[i].a.row_range(first, rows), job.terms[i].b[expert]}
                              : Term{};
  };
  const Index first_col = Index{blockIdx.x} * kWarpColumns;
  const Sums sums = sum_few_rows(term(0), first_col);
  write_few_rows(
      {job.out.row_range(first, rows), {}, term(1), job.bias.row_range(expert, 1), job.alpha},
      first_col, sums);
}

// A block for each tile of columns, split of the sum, and tile of rows.
GRAFT_KERNEL_WITH(skinny_partials, kBlockThreads, 2) {
  const auto [gemm, first_col] = column_tile(job, kBlockColumns);
  const auto all_rows = static_cast<int>(job.gemms[0].out.rows);
  const int first_row = static_cast<int>(blockIdx.z) * kBlockRows;
  const Activations x(gemm.layer.a.row_range(first_row, imin(kBlockRows, all_rows - first_row)));
  std::array<Sums, kBlockRows / kMmaRows> sums{};
  with_strip(gemm.layer.b, first_col + warp() * kWarpColumns, x.end(),
             [&](auto strip) GRAFT_INLINE { add_split(sums, strip, x, job.splits); });

  const auto stride = static_cast<int>(job.partials.row_stride);
  float* partials = floats(job.partials, blockIdx.y * all_rows + first_row) +
                    (blockIdx.x * kBlockColumns + warp() * kWarpColumns);
#pragma unroll
  for (int i = 0; i < 4 * kBlockRows / kMmaRows; ++i) {
    const int row = i / 4 * kMmaRows + sum_row(i % 4);
    if (first_row + row < all_rows) partials[row * stride + sum_col(i % 4)] = sums[i / 4][i % 4];
  }
}

// A thread for each run of a tile's columns, and row.
GRAFT_KERNEL(skinny_sums) {
  const auto [gemm, first_col] = column_tile(job, kBlockColumns);
  const Matrix& out = gemm.out;
  const Index row = Index{blockIdx.y} * blockDim.y + threadIdx.y;
  const Index col = first_col + thread() * kRun;
  if (row >= out.rows || col >= out.cols) return;
  if (gemm.accumulate) prefetch(out.at(row, col));
  const Run bias = gemm.bias ? row_of(gemm.bias, 0).run(col) : Run{};
  Run sums{};
#pragma unroll 4
  for (int split = 0; split < job.splits; ++split) {
    const auto part =
        pieces::words_at<kRun>(floats(job.partials, split * out.rows + row, own_item() * kRun));
    for_run([&](int i) { sums[i] += std::bit_cast<float>(part[i]); });
  }
  if (gemm.lora.a) {
    for_run([&](int i) { sums[i] += lora_sum(gemm.lora, row, imin(col + i, out.cols - 1)); });
  }
  const Run values = make_run([&](int i) { return fmaf(gemm.alpha, sums[i], bias[i]); });
  row_of(out, row).set_run(col, values, gemm.accumulate);
}

}  // namespace graft::cuda
