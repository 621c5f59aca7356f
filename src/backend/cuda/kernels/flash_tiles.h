#pragma once

// How attention's tiles reach shared memory and the tensor cores. This is all that differs between
// mma.sync and Hopper's wgmma. `Shape` is a FlashShape.

#include "backend/cuda/kernels/hopper.h"
#include "backend/cuda/kernels/values.h"

namespace graft::cuda {

/// Heads in shared memory, laid out as SharedFactor says, which also spreads them over the banks.
template <class Shape, int Rows>
struct HeadTile {
  static constexpr int kPanelBytes = Rows * kLineBytes;
  static constexpr int kBytes = Rows * Shape::kWidth * 2;

  std::byte* start;

  static constexpr int offset_of(int col) {
    return col / kLineValues * kPanelBytes + col % kLineValues * 2;
  }

  __device__ std::uint16_t* run(int row, int col) const {
    return reinterpret_cast<std::uint16_t*>(start + row * kLineBytes +
                                            (offset_of(col) ^ (row & 7) * 16));
  }

  /// Starts to fetch `Count` rows from `top` on, each from `offset(row - top)` values after `from`.
  /// Only those from `first` to `end` are read, up to `size` values. All else becomes zero.
  template <int Count = Rows, class Offset>
  __device__ void fetch(const std::byte* from, Index size, int top, int first, int end,
                        const Offset& offset) const {
    constexpr int kAcross = Shape::kWidth / kRun;
    constexpr int kDown = Shape::kFetchers / kAcross;
    const int own = thread_anew() % Shape::kFetchers;
    const int col = own % kAcross * kRun;
    if (col >= size) end = 0;
#pragma unroll 4
    for (int step = 0; step < Count; step += kDown) {
      const int row = top + step + own / kAcross;
      const bool reads = row >= first && row < end;
      start_copy(run(row, col), from + (reads ? 2 * (offset(row - top) + col) : 0), reads);
    }
  }

  /// The same for one head of rows that follow one another within each page. `row_of(row)` gives
  /// the matrix's row for one of the tile's that starts a page.
  template <class RowOf>
  __device__ void fetch_rows(const Matrix& from, Index head, Index size, int first, int end,
                             const RowOf& row_of) const {
    constexpr int kCount = Rows < kPageTokens ? Rows : kPageTokens;
    for (int top = 0; top < Rows; top += kCount) {
      const Index row = top < end ? row_of(top) : 0;
      fetch<kCount>(from.data + 2 * (row * from.row_stride + head * size), size, top, first, end,
                    [stride = from.row_stride](int own) { return own * stride; });
    }
  }
};

/// A block's shared memory: the tiles that it keeps, and stages through which pairs of others pass.
/// On Hopper a warpgroup of its own fetches, and the two others drift apart, so that one's softmax
/// runs beside the other's matmuls. Elsewhere all threads fetch a step ahead.
template <class Shape>
class Pipeline {
 public:
  using Kept = HeadTile<Shape, Shape::kKept>;
  using Passing = HeadTile<Shape, Shape::kPassing>;

  static __device__ Kept kept(int which) { return {shared_memory() + which * Kept::kBytes}; }
  static __device__ Passing passing(int step, int which) {
    return {kept(Shape::kKeptTiles).start + (2 * stage(step) + which) * Passing::kBytes};
  }
  /// One for each passing row, in the kernel that keeps keys.
  static __device__ QueryTotals* totals(int step) {
    return reinterpret_cast<QueryTotals*>(shared_memory() + Shape::kTileBytes) +
           stage(step) * Shape::kPassing;
  }

  /// Has `fetch_kept()` and each `fetch(step)` called, and `use(await)` by the threads that
  /// compute. `await(body)` calls `body(step)` as each step's tiles arrive.
  template <class FetchKept, class Fetch, class Use>
  static __device__ void run(int steps, const FetchKept& fetch_kept, const Fetch& fetch,
                             const Use& use) {
    if constexpr (Shape::kHopper) {
      auto& ring = *reinterpret_cast<Ring<Shape::kStages>*>(shared_memory() + Shape::kRingOffset);
      if (thread() == 0) ring.make(Shape::kFetchers, Shape::kKept / 16);
      __syncthreads();
      if (thread() >= 2 * Shape::kKept) {
        set_registers<40, false>();
        if (steps > 0) fetch_kept();
        for (int step = 0; step < steps; ++step) {
          ring.wait_until_free(step);
          fetch(step);
          arrive_after_copies(ring.filled_at(step));
        }
        finish_copies();
      } else {
        set_registers<232, true>();
        use([&](const auto& body) {
          for (int step = 0; step < steps; ++step) {
            ring.wait_until_filled(step);
            fence_for_async();
            body(step);
            __syncwarp();
            if (lane() == 0) arrive(ring.freed_at(step));
          }
        });
      }
    } else {
      use([&](const auto& body) {
        if (steps > 0) fetch_kept();
        for (int step = -1; step < steps; ++step) {
          if (step >= 0) finish_copies();
          __syncthreads();
          if (step + 1 < steps) fetch(step + 1);
          if (step >= 0) body(step);
        }
      });
    }
  }

  /// Starts sums = this warp's rows of `left`, times the transpose of `right`.
  static __device__ void start_scores(Strip<Shape::kPassing>& sums, const Kept& left,
                                      const Passing& right) {
    if constexpr (Shape::kHopper) {
      const SharedFactor a = shared_factor(left.start + warp() / 4 * 64 * kLineBytes, 0);
      const SharedFactor b = shared_factor(right.start, 0);
      begin_matmuls();
#pragma unroll
      for (int col = 0; col < Shape::kWidth; col += 16) {
        start_matmul<false>(sums, a + Kept::offset_of(col), b + Passing::offset_of(col), col > 0);
      }
      commit_matmuls();
    } else {
      sums = {};
#pragma unroll
      for (int step = 0; step < Shape::kWidth; step += 16) {
        const int col = step + lane() / 16 * kRun;
        const Fragment a = load_matrices(left.run(warp() * 16 + lane() % 16, col));
#pragma unroll
        for (int pair = 0; pair < Shape::kPassing / 16; ++pair) {
          const Fragment b = load_matrices(right.run(16 * pair + lane() % 16, col));
          multiply_add(sums[2 * pair], a, b[0], b[2]);
          multiply_add(sums[2 * pair + 1], a, b[1], b[3]);
        }
      }
    }
  }

  /// A strip in bf16, as a left factor.
  using Weights = std::array<Fragment, Shape::kPassing / 16>;

  static __device__ Weights rounded(const Strip<Shape::kPassing>& strip) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < Shape::kPassing / 4; ++i) {
      weights[i / 4][i % 4] = pack_bf16(strip[i / 2][i % 2 * 2], strip[i / 2][i % 2 * 2 + 1]);
    }
    return weights;
  }

  /// Starts sums += weights * the columns of `right` from `first` on.
  template <std::size_t Parts>
  static __device__ void start_weighted(std::array<Sums, Parts>& sums, const Weights& weights,
                                        const Passing& right, int first = 0) {
    if constexpr (Shape::kHopper) {
      const SharedFactor b =
          shared_factor(right.start + Passing::offset_of(first), Passing::kPanelBytes);
      pin(sums);
      begin_matmuls();
#pragma unroll
      for (int step = 0; step < Shape::kPassing / 16; ++step) {
        start_matmul<true>(sums, weights[step], b + step * 16 * kLineBytes, true);
      }
      commit_matmuls();
    } else {
#pragma unroll
      for (int step = 0; step < Shape::kPassing / 16; ++step) {
#pragma unroll
        for (int pair = 0; pair < int{Parts} / 2; ++pair) {
          const Fragment b = load_matrices_transposed(
              right.run(16 * step + lane() % 16, first + 16 * pair + lane() / 16 * kRun));
          multiply_add(sums[2 * pair], weights[step], b[0], b[1]);
          multiply_add(sums[2 * pair + 1], weights[step], b[2], b[3]);
        }
      }
    }
  }

  /// Waits for these sums, after which `Left` more were started.
  template <int Left = 0, class... Strips>
  static __device__ void finish([[maybe_unused]] Strips&... sums) {
    if constexpr (Shape::kHopper) {
      finish_matmuls<Left>();
      (pin(sums), ...);
    }
  }

 private:
  static __device__ int stage(int step) { return static_cast<unsigned>(step) % Shape::kStages; }
};

}  // namespace graft::cuda
