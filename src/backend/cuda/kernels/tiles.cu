// Products on tiles of kTile x kTile, for all that cuBLASLt does not take: short sums, which end
// LoRA's layers, and experts, whose rows only the device knows. Factors of any type and layout are
// decoded on their way to shared memory. bf16 goes through the tensor cores.

#include "backend/cuda/kernels/panel.h"

namespace graft::cuda {
namespace {

/// A block's tile. Each warp has 64 x 32 of its sums.
template <class Element, bool Decodes = false>
class Tile {
 public:
  __device__ Tile(const Matrix& out, Index first_row, Index first_col)
      : first_row_(first_row),
        first_col_(first_col),
        rows_(static_cast<int>(least(kTile, out.rows - first_row))),
        cols_(static_cast<int>(least(kTile, out.cols - first_col))) {}

  __device__ void add(const Matrix& a, const Matrix& b) {
    const Matrix left = a.row_range(first_row_, rows_);
    const Matrix right = b.transposed().row_range(first_col_, cols_);
    // One pair of panels is multiplied while the other arrives.
    int pair = 0;
    for (Index step = -kSteps; step < a.cols; step += kSteps, pair = 2 - pair) {
      finish_copies();
      __syncthreads();
      if (step + kSteps < a.cols) {
        panel(left, pair).fetch(left, step + kSteps);
        panel(right, pair + 1).fetch(right, step + kSteps);
      }
      if (step < 0) continue;
      multiply(panel(left, 2 - pair), panel(right, 3 - pair),
               static_cast<int>(least(kSteps, a.cols - step)));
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
    return {factor, shared_memory() + place * Factor::kBytes};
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

  Index first_row_;
  Index first_col_;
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
__device__ inline void multiply_tile(const TileProduct& job) {
  const Product& product = job.product;
  const TilePlace place(product.out.cols);
  Tile<Element> tile(product.out, place.down * kTile, place.first_col);
  if (job.addend || product.accumulate) tile.expect(job.addend ? job.addend : product.out);
  for (int i = 0; i < product.term_count; ++i)
    tile.add(product.term_list[i].a, product.term_list[i].b);
  tile.write(product.out, product.alpha, product.accumulate, job.addend, product.bias);
}

template <class Element, bool Decodes>
__device__ inline void multiply_grouped(const GroupedProduct& job) {
  const TilePlace place(job.out.cols);
  const auto start = [&](Index expert) { return first_tile(job.starts[expert], expert, kTile); };
  const Index expert = last_at_most(std::ssize(job.starts) - 1, place.down, start);
  const Index first = job.starts[expert] + (place.down - start(expert)) * kTile;
  const Index rows = job.starts[expert + 1] - first;
  if (rows <= 0) return;
  const Matrix out = job.out.row_range(first, rows);
  Tile<Element, Decodes> tile(out, 0, place.first_col);
  for (int i = 0; i < job.term_count; ++i) {
    tile.add(job.terms[i].a.row_range(first, rows), job.terms[i].b[expert]);
  }
  tile.write(out, job.alpha, false, {}, job.bias.row_range(expert, 1));
}

template <class Element>
__device__ inline void add_grouped_gradient(const GroupedGradient& job) {
  const Index expert = blockIdx.y;
  const Index first = job.starts[expert];
  const Index rows = job.starts[expert + 1] - first;
  if (rows == 0) return;
  const bool turned = !job.out[expert].row_major();
  const Matrix out = turned ? job.out[expert].transposed() : job.out[expert];
  const TilePlace place(out.cols);
  Tile<Element> tile(out, place.down * kTile, place.first_col);
  tile.add((turned ? job.right : job.left).row_range(first, rows).transposed(),
           (turned ? job.left : job.right).row_range(first, rows));
  tile.write(out, 1, true);
}

}  // namespace

// With two blocks on a multiprocessor, one multiplies while the other waits for memory.
GRAFT_KERNEL_WITH(tiles_bf16, kBlockThreads, 2) { multiply_tile<std::uint16_t>(job); }
GRAFT_KERNEL(tiles_f32) { multiply_tile<float>(job); }
GRAFT_KERNEL_WITH(grouped_tiles_bf16, kBlockThreads, 2) {
  multiply_grouped<std::uint16_t, false>(job);
}
GRAFT_KERNEL(grouped_tiles_quantized) { multiply_grouped<std::uint16_t, true>(job); }
GRAFT_KERNEL(grouped_tiles_f32) { multiply_grouped<float, true>(job); }
GRAFT_KERNEL_WITH(grouped_gradient_bf16, kBlockThreads, 2) {
  add_grouped_gradient<std::uint16_t>(job);
}
GRAFT_KERNEL(grouped_gradient_f32) { add_grouped_gradient<float>(job); }

}  // namespace graft::cuda
