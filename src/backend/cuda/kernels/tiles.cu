// GEMMs on tiles of kTile x kTile, for all that neither cuBLASLt nor wgmma takes: short sums,
// which end LoRA's layers, and experts, whose rows only the device knows. Factors of any layout are
// converted on their way to shared memory. bf16 goes through the tensor cores.

#include "backend/cuda/kernels/panel.h"

namespace graft::cuda {
namespace {

/// A block's tile. Each warp has 64 x 32 of its sums.
template <class Element, bool Decodes = false>
class Tile {
 public:
  __device__ Tile(const Matrix& out, Index first_row, Index first_col)
      : first_row_(static_cast<int>(first_row)),
        first_col_(static_cast<int>(first_col)),
        rows_(static_cast<int>(imin(kTile, out.rows - first_row))),
        cols_(static_cast<int>(imin(kTile, out.cols - first_col))) {}

  __device__ void add(const Matrix& a, const Matrix& b) { add(a, b, 0, static_cast<int>(a.cols)); }

  /// The steps of the sum from `first` to `end`.
  __device__ void add(const Matrix& a, const Matrix& b, int first, int end) {
    // One pair of panels is multiplied while the other arrives.
    int pair = 0;
    for (int step = first - kSteps; step < end; step += kSteps, pair = 2 - pair) {
      finish_copies();
      __syncthreads();
      // Not unrolled, so that neither factor's addresses stay in registers beside the sums.
#pragma unroll 1
      for (int side = 0; side < 2 && step + kSteps < end; ++side) {
        const Matrix factor = side == 0 ? a.block(first_row_, rows_, 0, end)
                                        : b.transposed().block(first_col_, cols_, 0, end);
        panel(factor, pair + side).fetch(factor, step + kSteps);
      }
      if (step < first) continue;
      multiply(panel(a, 2 - pair), panel(b.transposed(), 3 - pair), std::min(+kSteps, end - step));
    }
  }

  /// Asks now for what `write` will read.
  __device__ void expect(const Matrix& m) const {
    constexpr int kAcross = 4;
    const int col = thread() % kAcross * (kTile / kAcross);
    for (int row = thread() / kAcross; row < rows_ && col < cols_; row += kBlockThreads / kAcross) {
      prefetch(m.at(first_row_ + row, first_col_ + col));
    }
  }

  /// out = alpha * sums + addend + bias. The sums pass through shared memory, so that a warp writes
  /// whole lines.
  __device__ void write(const Matrix& out, float alpha, bool accumulate, const Matrix& addend = {},
                        const Matrix& bias = {}) const {
    constexpr int kStride = kTile + 8;
    static_assert(kTile * kStride * sizeof(float) <= kTileSharedBytes);
    auto* all = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    for_parts([&](int down, int across) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        all[row_at(down, i) * kStride + col_at(across, i)] = sums_[down][across][i];
      }
    });
    __syncthreads();
    constexpr int kAcross = kTile / kRun;
    const int col = thread() % kAcross * kRun;
    if (col >= cols_) return;
    const Index out_col = first_col_ + col;
    const Run shift = bias ? row_of(bias, 0).run(out_col) : Run{};
    for (int row = thread() / kAcross; row < rows_; row += kBlockThreads / kAcross) {
      const auto* first = reinterpret_cast<const std::byte*>(all + row * kStride + col);
      const Run sums = load_run(DType::F32, first, kRun);
      const Run more = addend ? row_of(addend, first_row_ + row).run(out_col) : Run{};
      const Run values = make_run([&](int i) { return fmaf(alpha, sums[i], more[i]) + shift[i]; });
      row_of(out, first_row_ + row).set_run(out_col, values, accumulate);
    }
  }

 private:
  static constexpr int kSteps = 128 / sizeof(Element);
  using Factor = Panel<Element, kTile, kSteps, Decodes>;

  static __device__ Factor panel(const Matrix& factor, int place) {
    return {factor, shared_memory() + place * Factor::kBytes, thread_anew()};
  }
  static __device__ int top(int down) { return warp() / 4 * 64 + down * 16; }
  static __device__ int side(int across) { return warp() % 4 * 32 + across * 8; }
  static __device__ int row_at(int down, int i) { return top(down) + lane() / 4 + i / 2 * 8; }
  static __device__ int col_at(int across, int i) { return side(across) + lane() % 4 * 2 + i % 2; }

  /// For each 16 x 8 of this warp that reaches into the output.
  template <class Body>
  __device__ void for_parts(const Body& body) const {
#pragma unroll
    for (int down = 0; down < 4; ++down) {
#pragma unroll
      for (int across = 0; across < 4; ++across) {
        if (top(down) < rows_ && side(across) < cols_) body(down, across);
      }
    }
  }

  __device__ void multiply(const Factor& left, const Factor& right, int steps) {
    if (top(0) >= rows_ || side(0) >= cols_) return;
    if constexpr (sizeof(Element) == 2) {
      for (int step = 0; step < steps; step += 16) {
        const std::array b{right.fragment(side(0), step), right.fragment(side(2), step)};
#pragma unroll
        for (int down = 0; down < 4; ++down) {
          if (top(down) >= rows_) continue;
          const Fragment a = left.fragment(top(down), step);
#pragma unroll
          for (int across = 0; across < 4; ++across) {
            const Fragment& pair = b[across / 2];
            multiply_add(sums_[down][across], a, pair[across % 2], pair[2 + across % 2]);
          }
        }
      }
    } else {
      for (int step = 0; step < steps; ++step) {
        for_parts([&](int down, int across) {
          Sums& sums = sums_[down][across];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[i] =
                fmaf(left.at(row_at(down, i), step), right.at(col_at(across, i), step), sums[i]);
          }
        });
      }
    }
  }

  int first_row_;
  int first_col_;
  int rows_;
  int cols_;
  std::array<std::array<Sums, 4>, 4> sums_{};
};

/// The tile's number down, and its first column. Neighbours share their rows of the left factor.
struct TilePlace {
  Index down;
  Index first_col;

  __device__ explicit TilePlace(Index cols)
      : down(blockIdx.x / ceil_div(cols, kTile)),
        first_col(blockIdx.x % ceil_div(cols, kTile) * kTile) {}
};

template <class Element>
__device__ inline void multiply_tile(const TileGemm& job) {
  const Gemm& gemm = job.gemm;
  const TilePlace place(gemm.out.cols);
  Tile<Element> tile(gemm.out, place.down * kTile, place.first_col);
  if (job.addend || gemm.accumulate) tile.expect(job.addend ? job.addend : gemm.out);
  for (int i = 0; i < gemm.term_count; ++i) tile.add(gemm.term_list[i].a, gemm.term_list[i].b);
  tile.write(gemm.out, gemm.alpha, gemm.accumulate, job.addend, gemm.bias);
}

template <class Element, bool Decodes>
__device__ inline void multiply_grouped(const GroupedGemm& job) {
  const TilePlace place(job.out.cols);
  const auto start = [&](Index expert) { return first_tile(job.starts[expert], expert, kTile); };
  const auto expert = static_cast<int>(last_at_most(std::ssize(job.starts) - 1, place.down, start));
  const Index first = job.starts[expert] + (place.down - start(expert)) * kTile;
  const Index end = job.starts[expert + 1];
  if (first >= end) return;
  Tile<Element, Decodes> tile(job.out.row_range(0, end), first, place.first_col);
  for (int i = 0; i < job.term_count; ++i) tile.add(job.terms[i].a, job.terms[i].b[expert]);
  tile.write(job.out, job.alpha, false, {}, job.bias.row_range(expert, 1));
}

template <class Element>
__device__ inline void add_grouped_gradient(const GroupedGradient& job) {
  const unsigned expert = blockIdx.y;
  const int first = job.starts[expert];
  const int end = job.starts[expert + 1];
  if (first == end) return;
  const TilePlace place(job.out[expert].cols);
  Tile<Element> tile(job.out[expert], place.down * kTile, place.first_col);
  tile.add(job.left.transposed(), job.right, first, end);
  tile.write(job.out[expert], 1, true);
}

}  // namespace

// With two blocks on a multiprocessor, one multiplies while the other waits for memory.
GRAFT_KERNEL_WITH(tiles_bf16, kBlockThreads, 2) { multiply_tile<std::uint16_t>(job); }
GRAFT_KERNEL_WITH(tiles_f32, kBlockThreads, 1) { multiply_tile<float>(job); }
GRAFT_KERNEL_WITH(grouped_tiles_bf16, kBlockThreads, 2) {
  multiply_grouped<std::uint16_t, false>(job);
}
GRAFT_KERNEL_WITH(grouped_tiles_quantized, kBlockThreads, 1) {
  multiply_grouped<std::uint16_t, true>(job);
}
GRAFT_KERNEL_WITH(grouped_tiles_f32, kBlockThreads, 1) { multiply_grouped<float, true>(job); }
GRAFT_KERNEL_WITH(grouped_gradient_bf16, kBlockThreads, 2) {
  add_grouped_gradient<std::uint16_t>(job);
}
GRAFT_KERNEL_WITH(grouped_gradient_f32, kBlockThreads, 1) { add_grouped_gradient<float>(job); }

}  // namespace graft::cuda
