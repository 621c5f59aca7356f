#pragma once

// One kernel keeps queries and one keeps keys. Each works out the scores again, which makes seven
// matmuls of five. In return no gradient has two writers: there are no atomics, and a run repeats
// to the bit.

#include "backend/cuda/kernels/flash.h"

namespace graft::cuda {

/// Turns the products of queries and keys into probabilities, and those of dout and the values into
/// the gradients of the former. Both have been started, in that order. `totals_of(part, i)` gives
/// the query's.
template <class Shape, class Mask, class TotalsOf>
__device__ inline void differentiate(Strip<Shape::kPassing>& scores,
                                     Strip<Shape::kPassing>& gradient, const Scoring& scoring,
                                     const Mask& mask, const TotalsOf& totals_of) {
  constexpr int kCols = Shape::kPassing;
  Pipeline<Shape>::finish(scores, gradient);
  for_strip<kCols>([&](int part, int i) { gradient[part][i] -= totals_of(part, i).mean; });
  if (scoring.inner != 0) {
    scoring.cap<kCols>(scores);
    for_strip<kCols>(
        [&](int part, int i) { gradient[part][i] *= fmaf(-scores[part][i], scores[part][i], 1); });
  }
  mask();
  for_strip<kCols>([&](int part, int i) {
    scores[part][i] =
        quick_exp2(fmaf(scores[part][i], scoring.factor, -totals_of(part, i).log2_sum));
  });
  for_strip<kCols>([&](int part, int i) { gradient[part][i] *= scores[part][i]; });
}

template <int Width, bool Hopper>
__device__ inline void flash_query_gradient(const AttentionGradient& job) {
  using Shape = FlashShape<FlashPass::Queries, Width, Hopper>;
  using Tiles = Pipeline<Shape>;
  const Attention& op = job.op.forward;
  const KeptQueries<Shape> queries(op, job.heads, 1);
  if (queries.count() <= 0) return;
  const auto use = [&](const auto& await) {
    const Scoring scoring(op);
    const Sight sight = queries.sight();
    const auto totals_of = [&](int row) {
      return *job.totals_of(queries.token(row), queries.head(row));
    };
    const std::array totals{totals_of(strip_row(0)), totals_of(strip_row(1))};
    Strip<Width> dq{};
    await([&](int step) {
      if (!queries.warp_has_any()) return;
      Strip<Shape::kPassing> scores;
      Strip<Shape::kPassing> gradient;
      Tiles::start_scores(scores, Tiles::kept(0), Tiles::passing(step, 0));
      Tiles::start_scores(gradient, Tiles::kept(1), Tiles::passing(step, 1));
      differentiate<Shape>(
          scores, gradient, scoring, [&] { queries.mask(scores, sight, step); },
          [&](int /*part*/, int i) { return totals[i / 2]; });
      const auto weights = Tiles::rounded(gradient);
      Tiles::start_weighted(dq, weights, Tiles::passing(step, 0));
      Tiles::finish(dq);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = strip_row(half);
      if (row >= queries.count()) continue;
      write_strip<Width>(dq, half, op.scale,
                         group_of(job.op.dq, queries.token(row), queries.head(row), op.head_size));
    }
  };
  const auto fetch_kept = [&] {
    queries.fetch(0, op.q, op.head_size);
    queries.fetch(1, job.op.dout, job.heads.value_size);
  };
  Tiles::run(
      queries.steps(), fetch_kept, [&](int step) { queries.fetch_keys(step); }, use);
}

/// The keys that a block keeps. The queries that see them pass by, one head after the other.
template <class Shape>
class KeptKeys {
 public:
  __device__ KeptKeys(const AttentionGradient& job, const Span& span, int kv_head, int first_key)
      : job_(job),
        op_(job.op.forward),
        span_(span),
        kv_head_(kv_head),
        first_key_(first_key),
        count_(static_cast<int>(imin(Shape::kKept, span.key_count() - first_key))),
        start_(static_cast<int>(imax(first_key, span.past))),
        end_(static_cast<int>(end_of_queries(op_, span, first_key + count_ - 1))),
        tiles_(start_ < end_ ? (end_ - start_ - 1) / kPassing + 1 : 0) {}

  __device__ void run() const {
    const auto fetch_kept = [&] {
      const auto row_of = [&](int row) { return key_row(row); };
      Tiles::kept(0).fetch_rows(op_.k, kv_head_, op_.head_size, 0, count_, row_of);
      Tiles::kept(1).fetch_rows(op_.v, kv_head_, job_.heads.value_size, 0, count_, row_of);
    };
    Tiles::run(
        tiles_ * job_.heads.group, fetch_kept, [&](int step) { fetch(step); },
        [&](const auto& await) { use(await); });
  }

 private:
  using Tiles = Pipeline<Shape>;
  static constexpr int kPassing = Shape::kPassing;
  static constexpr int kCols = Shape::kGradientColumns;

  static __device__ int first_col() {
    return Shape::kWidth == kCols ? 0 : static_cast<int>(blockIdx.z) * kCols;
  }
  __device__ Index key_row(int row) const { return span_.first_key_row() + first_key_ + row; }
  __device__ Index token(int position) const { return span_.begin - span_.past + position; }

  __device__ void fetch(int step) const {
    const int head = kv_head_ * job_.heads.group + step / tiles_;
    const int start = start_ + step % tiles_ * kPassing;
    const auto row_of = [&](int row) { return token(start + row); };
    Tiles::passing(step, 0).fetch_rows(op_.q, head, op_.head_size, 0, end_ - start, row_of);
    Tiles::passing(step, 1).fetch_rows(job_.op.dout, head, job_.heads.value_size, 0, end_ - start,
                                       row_of);
    if (const int row = thread() % Shape::kFetchers; row < kPassing) {
      const bool reads = start + row < end_;
      start_copy(Tiles::totals(step) + row, job_.totals_of(row_of(reads ? row : 0), head), reads);
    }
  }

  template <class Await>
  __device__ void use(const Await& await) const {
    const Scoring scoring(op_);
    const auto key = [&](int half) { return first_key_ + strip_row(half); };
    const auto end = [&](int half) {
      return static_cast<int>(imin(end_, end_of_queries(op_, span_, key(half))));
    };
    const Sight sight{{key(0), key(1)}, {end(0), end(1)}};
    Strip<kCols> dk{};
    Strip<kCols> dv{};
    int start = start_;
    await([&](int step) {
      if (!Shape::kHopper && warp() * 16 >= count_) return;
      Strip<kPassing> scores;
      Strip<kPassing> gradient;
      Tiles::start_scores(scores, Tiles::kept(0), Tiles::passing(step, 0));
      Tiles::start_scores(gradient, Tiles::kept(1), Tiles::passing(step, 1));
      const auto mask = [&] {
        sight.mask<kPassing>(scores, op_, start, [&](int half, int query) {
          return is_selected(op_.selection, token(query), key(half));
        });
      };
      const QueryTotals* totals = Tiles::totals(step) + lane() % 4 * 2;
      differentiate<Shape>(scores, gradient, scoring, mask,
                           [&](int part, int i) { return totals[part * 8 + i % 2]; });
      const auto probs = Tiles::rounded(scores);
      const auto weights = Tiles::rounded(gradient);
      Tiles::start_weighted(dv, probs, Tiles::passing(step, 1), first_col());
      Tiles::start_weighted(dk, weights, Tiles::passing(step, 0), first_col());
      Tiles::finish(dv, dk);
      start = start + kPassing < end_ ? start + kPassing : start_;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (strip_row(half) >= count_) continue;
      const Index row = key_row(strip_row(half));
      write_strip<kCols>(dk, half, op_.scale, group_of(job_.op.dk, row, kv_head_, op_.head_size),
                         first_col());
      write_strip<kCols>(dv, half, 1, group_of(job_.op.dv, row, kv_head_, job_.heads.value_size),
                         first_col());
    }
  }

  const AttentionGradient& job_;
  const Attention& op_;
  const Span& span_;
  int kv_head_;
  int first_key_;
  int count_;
  /// The positions of the queries that see any of these keys.
  int start_;
  int end_;
  int tiles_;
};

template <int Width, bool Hopper>
__device__ inline void flash_key_gradient(const AttentionGradient& job) {
  using Shape = FlashShape<FlashPass::Keys, Width, Hopper>;
  const std::span<const Span> spans = job.op.forward.spans;
  const FlashBlock block(job.heads.keys);
  const auto start = [=](Index i) { return first_tile(spans[i].first_key_row(), i, Shape::kKept); };
  const Index index = last_at_most(std::ssize(spans), block.tile, start);
  const Index first = (block.tile - start(index)) * Shape::kKept;
  if (first >= spans[index].key_count()) return;
  KeptKeys<Shape>(job, spans[index], block.kv_head, static_cast<int>(first)).run();
}

}  // namespace graft::cuda
