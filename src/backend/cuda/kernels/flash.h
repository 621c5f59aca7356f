#pragma once

// The parts of attention on tensor cores, for aligned bf16. A block keeps 64 rows, 16 for each
// warp, and the other side passes by in tiles. One tile is multiplied while the next arrives.

#include <numbers>

#include "backend/cuda/kernels/attention.h"

namespace graft::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

/// A warp's 16 rows of sums.
template <int Cols>
using Strip = std::array<Sums, Cols / 8>;

/// Calls `body(part, i)` for each `strip[part][i]` that a lane has.
template <int Cols, class Body>
__device__ inline void for_strip(const Body& body) {
#pragma unroll
  for (int part = 0; part < Cols / 8; ++part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) body(part, i);
  }
}

/// A lane has two of the block's rows: `half` is i / 2.
__device__ inline int strip_row(int half) { return warp() * 16 + lane() / 4 + half * 8; }
__device__ inline int strip_col(int part, int i) { return part * 8 + lane() % 4 * 2 + i % 2; }

/// Writes a lane's part of one of its rows, from the row's column `first` on.
template <int Cols>
__device__ inline void write_strip(const Strip<Cols>& strip, int half, float factor, const Row& to,
                                   int first = 0) {
#pragma unroll
  for (int part = 0; part < Cols / 8; ++part) {
    const int col = first + strip_col(part, 0);
    if (col >= to.count) continue;
    const float low = factor * strip[part][2 * half];
    const float high = factor * strip[part][2 * half + 1];
    if (to.type == DType::F32) {
      to.set(col, low);
      to.set(col + 1, high);
    } else {
      reinterpret_cast<std::uint32_t*>(to.data)[col / 2] = pack_bf16(low, high);
    }
  }
}

/// Heads in shared memory. Each row's runs are permuted, so that eight rows cover all banks.
template <int Rows, int Width>
struct HeadTile {
  std::uint16_t* values;

  /// It comes after this many rows of other tiles.
  static __device__ HeadTile after(int rows) {
    return {reinterpret_cast<std::uint16_t*>(shared_memory()) + rows * Width};
  }

  __device__ std::uint16_t* run(int row, int number) const {
    return values + row * Width + (number ^ (row & 7)) * kRun;
  }

  /// Starts to fetch rows `first` to `end`, each from `offset(row)` values into `from`. All else
  /// becomes zero.
  template <class Offset>
  __device__ void fetch(const Matrix& from, Index size, int first, int end,
                        const Offset& offset) const {
    constexpr int kAcross = Width / kRun;
    constexpr int kDown = FlashShape<Width>::kThreads / kAcross;
    const int number = thread() % kAcross;
    const auto* all = reinterpret_cast<const std::uint16_t*>(from.data);
#pragma unroll
    for (int step = 0; step < Rows / kDown; ++step) {
      const int row = step * kDown + thread() / kAcross;
      const bool reads = row >= first && row < end && number * kRun < size;
      start_copy(run(row, number), reads ? all + offset(row) + number * kRun : all, reads);
    }
  }

  /// The same for one head of consecutive rows, the tile's first of which is `from_row`.
  __device__ void fetch_rows(const Matrix& from, Index from_row, Index head, Index size, int first,
                             int end) const {
    const Index start = from.position(from_row, head * size);
    fetch(from, size, first, end, [&](int row) { return start + row * from.row_stride; });
  }
};

/// This warp's rows of `kept`, times the transpose of `passing`.
template <int Kept, int Passing, int Width>
__device__ inline Strip<Passing> multiply_heads(const HeadTile<Kept, Width>& kept,
                                                const HeadTile<Passing, Width>& passing) {
  Strip<Passing> sums{};
#pragma unroll
  for (int step = 0; step < Width / 16; ++step) {
    const int number = 2 * step + lane() / 16;
    const Fragment a = load_matrices(kept.run(warp() * 16 + lane() % 16, number));
#pragma unroll
    for (int pair = 0; pair < Passing / 16; ++pair) {
      const Fragment b = load_matrices(passing.run(16 * pair + lane() % 16, number));
      multiply_add(sums[2 * pair], a, b[0], b[2]);
      multiply_add(sums[2 * pair + 1], a, b[1], b[3]);
    }
  }
  return sums;
}

/// sums += weights * the columns of `passing` from `first` on. The weights are rounded to bf16.
template <int Cols, int Passing, int Width>
__device__ inline void add_weighted(Strip<Cols>& sums, const Strip<Passing>& weights,
                                    const HeadTile<Passing, Width>& passing, int first = 0) {
#pragma unroll
  for (int step = 0; step < Passing / 16; ++step) {
    const Sums& low = weights[2 * step];
    const Sums& high = weights[2 * step + 1];
    const Fragment a{pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]),
                     pack_bf16(high[0], high[1]), pack_bf16(high[2], high[3])};
#pragma unroll
    for (int pair = 0; pair < Cols / 16; ++pair) {
      const Fragment b = load_matrices_transposed(
          passing.run(16 * step + lane() % 16, first / kRun + 2 * pair + lane() / 16));
      multiply_add(sums[2 * pair], a, b[0], b[1]);
      multiply_add(sums[2 * pair + 1], a, b[2], b[3]);
    }
  }
}

/// Turns products into scores times log2(e), which exp2 takes in one instruction.
template <int Cols>
__device__ inline void to_scores(Strip<Cols>& strip, const Attention& op) {
  if (op.soft_cap == 0) {
    for_strip<Cols>([&](int part, int i) { strip[part][i] *= op.scale * kLog2E; });
    return;
  }
  const float inner = op.scale / op.soft_cap;
  for_strip<Cols>([&](int part, int i) {
    strip[part][i] = op.soft_cap * kLog2E * tanhf(strip[part][i] * inner);
  });
}

/// The queries that a block keeps. The heads of a key head take turns in its rows, so they share
/// the keys' way from memory: in decoding that is all the cost.
class KeptQueries {
 public:
  static constexpr int kRows = FlashShape<64>::kKept;

  // Late queries see the most keys, so their blocks start first.
  __device__ explicit KeptQueries(const Attention& op)
      : op_(op),
        group_(static_cast<int>(op.heads() / op.key_heads())),
        tile_(span_tile(op.spans, gridDim.x - 1 - blockIdx.x, kRows, group_)),
        count_(static_cast<int>(least(kRows, tile_.span.length * group_ - tile_.first))) {}

  __device__ int count() const { return count_; }
  __device__ bool warp_has_any() const { return warp() * 16 < count_; }
  __device__ const Span& span() const { return tile_.span; }

  /// Rows past the last repeat it.
  __device__ Index token(int row) const { return span().begin + number(row) / group_; }
  __device__ Index head(int row) const { return Index{blockIdx.y} * group_ + number(row) % group_; }
  __device__ Index position(int row) const { return span().past + number(row) / group_; }

  __device__ KeyRange keys(int splits) const {
    return {first_key(op_, position(0)), position(count_ - 1) + 1, splits};
  }

  template <int Width>
  __device__ void fetch(const HeadTile<kRows, Width>& tile, const Matrix& from, Index size) const {
    tile.fetch(from, size, 0, count_,
               [&](int row) { return from.position(token(row), head(row) * size); });
  }

 private:
  __device__ int number(int row) const {
    return static_cast<int>(tile_.first) + (row < count_ ? row : count_ - 1);
  }

  const Attention& op_;
  int group_;
  SpanTile tile_;
  int count_;
};

/// What a lane's two rows see of the other side: positions from `first` to `end`.
struct Sight {
  std::array<int, 2> first;
  std::array<int, 2> end;

  /// Sets the scores of all else to -infinity, and tells whether the warp has any left.
  /// `selected(half, position)` is asked only if the operation has a selection.
  template <int Cols, class Selected>
  __device__ bool mask(Strip<Cols>& scores, const Attention& op, int start,
                       const Selected& selected) const {
    const bool selects = op.selection.bits != nullptr;
    const bool whole = !selects && start >= first[0] && start >= first[1] &&
                       start + Cols <= end[0] && start + Cols <= end[1];
    if (__all_sync(kAllLanes, whole)) return true;
    bool any = false;
    for_strip<Cols>([&](int part, int i) {
      const int position = start + strip_col(part, i);
      const bool sees = position >= first[i / 2] && position < end[i / 2] &&
                        (!selects || selected(i / 2, position));
      if (!sees) scores[part][i] = -INFINITY;
      any |= sees;
    });
    return __any_sync(kAllLanes, any);
  }
};

/// Calls `body(scores, keys, values)` for each tile of keys of which this warp's queries see any.
/// The tiles lie after `kept_rows` rows of shared memory, whose fetching must have started.
template <int Passing, int Width, class Body>
__device__ inline void for_key_tiles(const Attention& op, const KeptQueries& queries, int splits,
                                     int kept_rows, const Body& body) {
  using Tile = HeadTile<Passing, Width>;
  const KeyRange range = queries.keys(splits);
  const Index value_size = op.value_size();
  const std::array tokens{queries.token(strip_row(0)), queries.token(strip_row(1))};
  Sight sight;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Index position = queries.position(strip_row(half));
    sight.first[half] = static_cast<int>(first_key(op, position));
    sight.end[half] = static_cast<int>(position + 1);
  }
  const auto first = static_cast<int>(range.first);
  const auto end = static_cast<int>(range.end);
  const auto tile = [=](int start, int kind) {
    return Tile::after(kept_rows + (start / Passing % 2 * 2 + kind) * Passing);
  };
  const auto fetch = [&](int start) {
    if (start >= end) return;
    const Index row = queries.span().key_row(start);
    tile(start, 0).fetch_rows(op.k, row, blockIdx.y, op.head_size, first - start, end - start);
    tile(start, 1).fetch_rows(op.v, row, blockIdx.y, value_size, first - start, end - start);
  };
  fetch(first / Passing * Passing);
  for (int start = first / Passing * Passing; start < end; start += Passing) {
    finish_copies();
    __syncthreads();
    fetch(start + Passing);
    if (!queries.warp_has_any()) continue;
    Strip<Passing> scores =
        multiply_heads(HeadTile<KeptQueries::kRows, Width>::after(0), tile(start, 0));
    to_scores<Passing>(scores, op);
    const auto selected = [&](int half, int key) {
      return is_selected(op.selection, tokens[half], key);
    };
    if (sight.mask<Passing>(scores, op, start, selected))
      body(scores, tile(start, 0), tile(start, 1));
  }
  // A split may have no keys.
  finish_copies();
}

}  // namespace graft::cuda
