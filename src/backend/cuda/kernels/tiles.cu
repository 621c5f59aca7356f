// Products on tiles of kTile x kTile, for all that cuBLASLt does not take: short sums, which end
// LoRA's layers, and experts, whose rows only the device knows. Factors of any type and layout are
// decoded on their way to shared memory. bf16 goes through the tensor cores.

#include "backend/cuda/kernels/decoding.h"

namespace graft::cuda {
namespace {

/// Some steps of the sum for a tile's rows, or for its columns, in shared memory. It keeps the
/// factor's layout. Lines are padded by 16 bytes, which spreads them over the banks.
template <class Element>
class Panel {
 public:
  static constexpr int kSteps = 128 / sizeof(Element);
  static constexpr int kPadding = 16 / sizeof(Element);
  static constexpr DType kType = sizeof(Element) == 2 ? DType::BF16 : DType::F32;

  /// `factor` is [the tile's rows or columns, all steps].
  __device__ Panel(const Matrix& factor, int place)
      : values_(reinterpret_cast<Element*>(shared_memory() + place * (kTileSharedBytes / 4))),
        by_steps_(factor.row_major()),
        stride_((by_steps_ ? kSteps : kTile) + kPadding) {}

  /// Steps past the factor's end are zero, up to a multiple of 16. Other places stay unset.
  __device__ void fetch(const Matrix& factor, Index first_step) const {
    const Matrix part = factor.col_range(first_step, least(kSteps, factor.cols - first_step));
    const Matrix lines = by_steps_ ? part : part.transposed();
    const auto steps = static_cast<int>(round_up(part.cols, 16));
    const int line_count = by_steps_ ? static_cast<int>(part.rows) : steps;
    const int length = by_steps_ ? steps : static_cast<int>(part.rows);
    const int across = (by_steps_ ? kSteps : kTile) / kRun;
    const int col = thread() % across * kRun;
    if (col >= length) return;
    for (int line = thread() / across; line < line_count; line += kBlockThreads / across) {
      Element* to = values_ + line * stride_ + col;
      const Index count = line < lines.rows ? lines.cols - col : 0;
      if (sizeof(Element) == 2 && lines.type == DType::BF16 && count >= kRun &&
          is_aligned(lines.at(line, col))) {
        start_copy(to, lines.at(line, col), true);
      } else {
        store_run(kType, reinterpret_cast<std::byte*>(to), kRun,
                  count > 0 ? decode_run(lines, line, col, count) : Run{});
      }
    }
  }

  __device__ Element at(int index, int step) const {
    return values_[by_steps_ ? index * stride_ + step : step * stride_ + index];
  }

  /// 16 x 16, as a left factor has them.
  __device__ Fragment fragment(int index, int step) const {
    const int within = lane() % 8;
    index += lane() / 8 % 2 * 8;
    step += lane() / 16 * 8;
    if (by_steps_) return load_matrices(values_ + (index + within) * stride_ + step);
    return load_matrices_transposed(values_ + (step + within) * stride_ + index);
  }

 private:
  Element* values_;
  bool by_steps_;
  int stride_;
};

/// A block's tile. Each warp has 64 x 32 of its sums.
template <class Element>
class Tile {
 public:
  __device__ Tile(const Matrix& out, Index first_row, Index first_col)
      : first_row_(first_row),
        first_col_(first_col),
        rows_(static_cast<int>(least(kTile, out.rows - first_row))),
        cols_(static_cast<int>(least(kTile, out.cols - first_col))) {}

  __device__ void add(const Matrix& a, const Matrix& b) {
    constexpr int kSteps = Panel<Element>::kSteps;
    const Matrix left = a.row_range(first_row_, rows_);
    const Matrix right = b.transposed().row_range(first_col_, cols_);
    // One pair of panels is multiplied while the other arrives.
    int pair = 0;
    for (Index step = -kSteps; step < a.cols; step += kSteps, pair = 2 - pair) {
      finish_copies();
      __syncthreads();
      if (step + kSteps < a.cols) {
        Panel<Element>(left, pair).fetch(left, step + kSteps);
        Panel<Element>(right, pair + 1).fetch(right, step + kSteps);
      }
      if (step < 0) continue;
      multiply({left, 2 - pair}, {right, 3 - pair}, static_cast<int>(least(kSteps, a.cols - step)));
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

  __device__ void multiply(const Panel<Element>& left, const Panel<Element>& right, int steps) {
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

template <class Element>
__device__ inline void multiply_grouped(const GroupedProduct& job) {
  const TilePlace place(job.out.cols);
  const auto start = [&](Index expert) { return first_tile(job.starts[expert], expert, kTile); };
  const Index expert = last_at_most(std::ssize(job.starts) - 1, place.down, start);
  const Index first = job.starts[expert] + (place.down - start(expert)) * kTile;
  const Index rows = job.starts[expert + 1] - first;
  if (rows <= 0) return;
  const Matrix out = job.out.row_range(first, rows);
  Tile<Element> tile(out, 0, place.first_col);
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
GRAFT_KERNEL_WITH(grouped_tiles_bf16, kBlockThreads, 2) { multiply_grouped<std::uint16_t>(job); }
GRAFT_KERNEL(grouped_tiles_f32) { multiply_grouped<float>(job); }
GRAFT_KERNEL_WITH(grouped_gradient_bf16, kBlockThreads, 2) {
  add_grouped_gradient<std::uint16_t>(job);
}
GRAFT_KERNEL(grouped_gradient_f32) { add_grouped_gradient<float>(job); }

}  // namespace graft::cuda
