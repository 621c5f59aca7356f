// One kernel keeps queries and one keeps keys. Each works out the scores again, and in return no
// gradient has two writers: there are no atomics, and a run repeats to the bit.

#include "backend/cuda/kernels/flash.h"

namespace graft::cuda {
namespace {

/// What a query's softmax leaves for the backward pass.
struct QueryTotals {
  float log_sum = 0;  // times log2(e)
  float mean = 0;

  static __device__ QueryTotals of(const AttentionGradient& job, Index token, Index head) {
    return {*floats(job.op.forward.log_sum, token, head) * kLog2E, *floats(job.means, token, head)};
  }

  /// Turns a score into its share, and the share's gradient into the score's.
  __device__ void apply(float& score, float& gradient, float inverse_cap) const {
    const bool masked = score == -INFINITY;
    const float slope = fmaf(-score * inverse_cap, score * inverse_cap, 1);
    score = masked ? 0 : quick_exp2(score - log_sum);
    gradient = masked ? 0 : score * (gradient - mean) * slope;
  }
};

__device__ inline float inverse_cap_of(const Attention& op) {
  return op.soft_cap == 0 ? 0 : kLn2 / op.soft_cap;
}

template <int Width>
__device__ inline void query_gradient_in_tiles(const AttentionGradient& job) {
  constexpr int kKept = FlashShape<Width>::kKept;
  constexpr int kPassing = FlashShape<Width>::kBackwardPassing;
  const Attention& op = job.op.forward;
  const KeptQueries queries(op);
  if (queries.count() <= 0) return;
  const auto dout = HeadTile<kKept, Width>::after(kKept);
  queries.fetch(HeadTile<kKept, Width>::after(0), op.q, op.head_size);
  queries.fetch(dout, job.op.dout, op.value_size());
  const auto totals_of = [&](int row) {
    return QueryTotals::of(job, queries.token(row), queries.head(row));
  };
  const std::array totals{totals_of(strip_row(0)), totals_of(strip_row(1))};
  const float inverse_cap = inverse_cap_of(op);

  Strip<Width> dq{};
  const auto add_tile = [&](Strip<kPassing>& scores, const auto& keys, const auto& values) {
    Strip<kPassing> gradient = multiply_heads(dout, values);
    for_strip<kPassing>([&](int part, int i) {
      totals[i / 2].apply(scores[part][i], gradient[part][i], inverse_cap);
    });
    add_weighted<Width>(dq, gradient, keys);
  };
  for_key_tiles<kPassing, Width>(op, queries, 1, 2 * kKept, add_tile);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = strip_row(half);
    if (row >= queries.count()) continue;
    write_strip<Width>(dq, half, op.scale,
                       group_of(job.op.dq, queries.token(row), queries.head(row), op.head_size));
  }
}

template <int Width>
class KeyGradients {
 public:
  __device__ KeyGradients(const AttentionGradient& job, const Span& span, int first_key)
      : job_(job),
        op_(job.op.forward),
        span_(span),
        first_key_(first_key),
        count_(static_cast<int>(least(kKept, span.key_count() - first_key))),
        start_(static_cast<int>(most(first_key, span.past))),
        end_(static_cast<int>(end_of_queries(op_, span, first_key + count_ - 1))) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + strip_row(half);
      sight_.first[half] = key;
      sight_.end[half] = static_cast<int>(end_of_queries(op_, span, key));
    }
  }

  __device__ void run() {
    const Index row = span_.first_key_row() + first_key_;
    keys().fetch_rows(op_.k, row, blockIdx.y, op_.head_size, 0, count_);
    values().fetch_rows(op_.v, row, blockIdx.y, value_size_, 0, count_);
    const auto group = static_cast<int>(op_.heads() / op_.key_heads());
    const int first_head = static_cast<int>(blockIdx.y) * group;
    Step step{first_head, start_, 0};
    fetch(step);
    while (start_ < end_ && step.head < first_head + group) {
      const bool wraps = step.start + kPassing >= end_;
      const Step next{step.head + (wraps ? 1 : 0), wraps ? start_ : step.start + kPassing,
                      1 - step.pair};
      finish_copies();
      __syncthreads();
      if (next.head < first_head + group) fetch(next);
      if (warp() * 16 < count_) add(step);
      step = next;
    }
    // No query may see them.
    finish_copies();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (strip_row(half) >= count_) continue;
      const Index key = row + strip_row(half);
      write_strip<kCols>(dk_, half, op_.scale, group_of(job_.op.dk, key, blockIdx.y, op_.head_size),
                         first_col());
      write_strip<kCols>(dv_, half, 1, group_of(job_.op.dv, key, blockIdx.y, value_size_),
                         first_col());
    }
  }

 private:
  static constexpr int kKept = FlashShape<Width>::kKept;
  static constexpr int kPassing = FlashShape<Width>::kBackwardPassing;
  static constexpr int kCols = FlashShape<Width>::kGradientColumns;
  using Kept = HeadTile<kKept, Width>;
  using Passing = HeadTile<kPassing, Width>;

  /// One tile of one head's queries, and the pair of places that it takes in shared memory.
  struct Step {
    int head;
    int start;
    int pair;

    __device__ Passing queries() const { return Passing::after(2 * kKept + 2 * pair * kPassing); }
    __device__ Passing dout() const {
      return Passing::after(2 * kKept + (2 * pair + 1) * kPassing);
    }
  };

  static __device__ Kept keys() { return Kept::after(0); }
  static __device__ Kept values() { return Kept::after(kKept); }
  static __device__ int first_col() {
    return Width == kCols ? 0 : static_cast<int>(blockIdx.z) * kCols;
  }

  __device__ void fetch(const Step& step) const {
    const Index row = span_.begin + step.start - span_.past;
    step.queries().fetch_rows(op_.q, row, step.head, op_.head_size, 0, end_ - step.start);
    step.dout().fetch_rows(job_.op.dout, row, step.head, value_size_, 0, end_ - step.start);
  }

  __device__ void add(const Step& step) {
    Strip<kPassing> scores = multiply_heads(keys(), step.queries());
    to_scores<kPassing>(scores, op_);
    const Index begin = span_.begin - span_.past;
    const auto selected = [&](int half, int query) {
      return is_selected(op_.selection, begin + query, sight_.first[half]);
    };
    if (!sight_.template mask<kPassing>(scores, op_, step.start, selected)) return;
    Strip<kPassing> gradient = multiply_heads(values(), step.dout());
    const float inverse_cap = inverse_cap_of(op_);
    for_strip<kPassing>([&](int part, int i) {
      const Index token = begin + least(step.start + strip_col(part, i), end_ - 1);
      QueryTotals::of(job_, token, step.head)
          .apply(scores[part][i], gradient[part][i], inverse_cap);
    });
    add_weighted<kCols>(dv_, scores, step.dout(), first_col());
    add_weighted<kCols>(dk_, gradient, step.queries(), first_col());
  }

  const AttentionGradient& job_;
  const Attention& op_;
  const Span& span_;
  int first_key_;
  int count_;
  /// The positions of the queries that see any of these keys.
  int start_;
  int end_;
  Index value_size_ = op_.value_size();
  Sight sight_{};
  Strip<kCols> dk_{};
  Strip<kCols> dv_{};
};

template <int Width>
__device__ inline void key_gradient_in_tiles(const AttentionGradient& job) {
  constexpr int kKept = FlashShape<Width>::kKept;
  const std::span<const Span> spans = job.op.forward.spans;
  const auto start = [=](Index i) { return first_tile(spans[i].first_key_row(), i, kKept); };
  const Index index = last_at_most(std::ssize(spans), blockIdx.x, start);
  const Index first = (blockIdx.x - start(index)) * kKept;
  if (first >= spans[index].key_count()) return;
  KeyGradients<Width>(job, spans[index], static_cast<int>(first)).run();
}

[[maybe_unused]] constexpr int kThreads = FlashShape<64>::kThreads;

}  // namespace

GRAFT_KERNEL_WITH(flash_queries_64, kThreads) { query_gradient_in_tiles<64>(job); }
GRAFT_KERNEL_WITH(flash_queries_128, kThreads) { query_gradient_in_tiles<128>(job); }
GRAFT_KERNEL_WITH(flash_queries_256, kThreads) { query_gradient_in_tiles<256>(job); }
GRAFT_KERNEL_WITH(flash_keys_64, kThreads) { key_gradient_in_tiles<64>(job); }
GRAFT_KERNEL_WITH(flash_keys_128, kThreads) { key_gradient_in_tiles<128>(job); }
GRAFT_KERNEL_WITH(flash_keys_256, kThreads) { key_gradient_in_tiles<256>(job); }

}  // namespace graft::cuda
