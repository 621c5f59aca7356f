#pragma once

// What the passes of flash attention share, for aligned bf16. A block keeps 16 rows for each warp,
// and the other side passes by in tiles.

#include <numbers>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/flash_tiles.h"

namespace graft::cuda {

inline constexpr float kLn2 = std::numbers::ln2_v<float>;

/// A lane has two of the block's rows: `half` is i / 2.
__device__ inline int strip_row(int half) { return warp() * 16 + lane() / 4 + half * 8; }

/// Writes a lane's part of one of its rows, from the row's column `first` on.
template <int Cols>
__device__ inline void write_strip(const Strip<Cols>& strip, int half, float factor, const Row& to,
                                   int first = 0) {
  const auto count = static_cast<int>(to.count) - first;
  const auto write = [&]<class Pair>(Pair* pairs, const auto& pair_of) {
    pairs += first / 2 + lane() % 4;
#pragma unroll
    for (int part = 0; part < Cols / 8; ++part) {
      if (part * 8 >= count) continue;
      pairs[4 * part] = pair_of(factor * strip[part][2 * half], factor * strip[part][2 * half + 1]);
    }
  };
  if (to.type == DType::F32) {
    write(reinterpret_cast<float2*>(to.data), [](float x, float y) { return float2{x, y}; });
  } else {
    write(reinterpret_cast<std::uint32_t*>(to.data),
          [](float x, float y) { return pack_bf16(x, y); });
  }
}

/// Each tile has a block for each KV head, and those are neighbours.
struct FlashBlock {
  int kv_head;
  int tile;
  int tiles;

  __device__ explicit FlashBlock(int num_kv_heads)
      : kv_head(static_cast<int>(blockIdx.x) % num_kv_heads),
        tile(static_cast<int>(blockIdx.x) / num_kv_heads),
        tiles(static_cast<int>(gridDim.x) / num_kv_heads) {}
};

/// What `cap` leaves of a product, times `factor`, is its score times log2(e).
struct Scoring {
  float factor;
  /// 0 without a soft cap.
  float inner;

  __device__ explicit Scoring(const Attention& op)
      : factor((op.soft_cap == 0 ? op.scale : op.soft_cap) * kLog2E),
        inner(op.soft_cap == 0 ? 0 : op.scale / op.soft_cap) {}

  template <int Cols>
  __device__ void cap(Strip<Cols>& strip) const {
    if (inner == 0) return;
    for_strip<Cols>([&](int part, int i) { strip[part][i] = tanhf(strip[part][i] * inner); });
  }
};

/// What a lane's two rows see of the other side: positions from `first` to `end`.
struct Sight {
  std::array<int, 2> first;
  std::array<int, 2> end;

  /// Sets the scores of all else to -infinity. `selected(half, position)` is asked only if the
  /// operation has a selection.
  template <int Cols, class Selected>
  __device__ void mask(Strip<Cols>& scores, const Attention& op, int start,
                       const Selected& selected) const {
    const bool selects = op.selection.bits != nullptr;
    const bool whole = !selects && start >= first[0] && start >= first[1] &&
                       start + Cols <= end[0] && start + Cols <= end[1];
    if (__all_sync(kAllLanes, whole)) return;
    const auto sees = [&](int half, int col) {
      const int own = start + lane() % 4 * 2;
      return col >= first[half] - own && col < end[half] - own;
    };
    for_strip<Cols>([&](int part, int i) {
      if (!sees(i / 2, part * 8 + i % 2)) scores[part][i] = -INFINITY;
    });
    if (!selects) return;
    // Not unrolled, so that what few models need takes few registers.
    std::uint64_t barred = 0;
#pragma unroll 1
    for (int value = 0; value < Cols / 2; ++value) {
      const bool lower = value % 4 >= 2;
      const int position = start + strip_col(value / 4, value % 4);
      if (position < (lower ? end[1] : end[0]) && position >= (lower ? first[1] : first[0]) &&
          !selected(lower ? 1 : 0, position)) {
        barred |= std::uint64_t{1} << value;
      }
    }
    for_strip<Cols>([&](int part, int i) {
      if ((barred >> (4 * part + i) & 1) != 0) scores[part][i] = -INFINITY;
    });
  }
};

/// The queries that a block keeps, and the keys that pass them. The heads of one group take turns
/// in its rows, so they share the keys' way from memory: in decoding that is all the cost.
template <class Shape>
class KeptQueries {
 public:
  using Tiles = Pipeline<Shape>;

  // Late queries see the most keys, so their blocks start first.
  __device__ KeptQueries(const Attention& op, const HeadCounts& heads, int splits)
      : op_(op), heads_(heads), block_(heads.keys) {
    const SpanTile tile =
        span_tile(op.spans, block_.tiles - 1 - block_.tile, Shape::kKept, heads.group);
    span_ = &tile.span;
    first_row_ = static_cast<int>(tile.first);
    count_ = static_cast<int>(imin(Shape::kKept, span_->length * heads.group - tile.first));
    if (count_ <= 0) return;
    const KeyRange range(first_key(op, position(0)), position(count_ - 1) + 1, splits);
    first_key_ = static_cast<int>(range.first);
    end_key_ = static_cast<int>(range.end);
  }

  __device__ int count() const { return count_; }
  /// wgmma takes four warps together.
  __device__ bool warp_has_any() const { return Shape::kHopper || warp() * 16 < count_; }

  /// Rows past the last repeat it.
  __device__ Index token(int row) const { return span_->begin + number(row) / heads_.group; }
  __device__ int head(int row) const {
    return block_.kv_head * heads_.group + number(row) % heads_.group;
  }

  __device__ int steps() const {
    return first_key_ < end_key_ ? (end_key_ - start(0) - 1) / Shape::kPassing + 1 : 0;
  }

  __device__ void fetch(int which, const Matrix& from, Index size) const {
    Tiles::kept(which).fetch(from.data, size, 0, 0, count_, [&](int row) {
      return token(row) * from.row_stride + head(row) * size;
    });
  }

  __device__ void fetch_keys(int step) const {
    const int first = first_key_ - start(step);
    const int end = end_key_ - start(step);
    const auto row_of = [&](int row) { return span_->key_row(start(step) + row); };
    Tiles::passing(step, 0).fetch_rows(op_.k, block_.kv_head, op_.head_size, first, end, row_of);
    Tiles::passing(step, 1).fetch_rows(op_.v, block_.kv_head, heads_.value_size, first, end,
                                       row_of);
  }

  __device__ Sight sight() const {
    const auto first = [&](int half) {
      return static_cast<int>(imax(first_key_, first_key(op_, position(strip_row(half)))));
    };
    const auto end = [&](int half) {
      return static_cast<int>(imin(end_key_, position(strip_row(half)) + 1));
    };
    return {{first(0), first(1)}, {end(0), end(1)}};
  }

  __device__ void mask(Strip<Shape::kPassing>& scores, const Sight& sight, int step) const {
    sight.mask<Shape::kPassing>(scores, op_, start(step), [&](int half, int key) {
      return is_selected(op_.selection, token(strip_row(half)), key);
    });
  }

 private:
  __device__ int number(int row) const { return first_row_ + (row < count_ ? row : count_ - 1); }
  __device__ Index position(int row) const { return span_->past + number(row) / heads_.group; }
  __device__ int start(int step) const {
    return (first_key_ & -Shape::kPassing) + step * Shape::kPassing;
  }

  const Attention& op_;
  const HeadCounts& heads_;
  FlashBlock block_;
  const Span* span_;
  int first_row_;
  int count_;
  int first_key_ = 0;
  int end_key_ = 0;
};

}  // namespace graft::cuda
