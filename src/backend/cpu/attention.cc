#include "backend/cpu/attention.h"

#include <cmath>
#include <cstring>
#include <limits>

namespace graft::cpu {
namespace {

using PerQuery = std::array<float, kQueryBlock>;

Index group_size(const Attention& op) { return op.heads() / op.key_heads(); }

Index block_count(const Attention& op, const Span& span) {
  return ceil_div(span.length * group_size(op), kQueryBlock);
}

// The backward pass deals a long span's blocks out to several tasks, each with its own sums for
// the keys. Their number must not follow the threads, or the result's bits would.
Index part_count(const Attention& op, const Span& span) {
  constexpr Index kTokensPerPart = 256;
  constexpr Index kTasksPerSpan = 16;
  return std::clamp<Index>(span.length / kTokensPerPart, 1,
                           ceil_div(kTasksPerSpan, op.key_heads()));
}

// Up to kQueryBlock queries that read one key head. Taking all heads of a token before the next
// token shares the keys among them, and wastes less above the diagonal.
class QueryBlock {
 public:
  static constexpr Index kSlots = 16;
  static Index slot_bytes(const Attention& op) {
    return round_up(op.head_size, kQueryBlock) * kQueryBlock * kWordBytes;
  }

  QueryBlock(const Kernels& kernels, const Attention& op, const Span& span, Index key_head,
             Index block, std::byte* memory)
      : kernels_(kernels),
        op_(op),
        span_(span),
        key_head_(key_head),
        group_(group_size(op)),
        first_(block * kQueryBlock),
        count_(std::min(kQueryBlock, span.length * group_ - first_)),
        memory_(memory) {
    for (Index i = 0; i < kQueryBlock; ++i) {
      positions_[i] = static_cast<std::int32_t>(span.past + token(std::min(i, count_ - 1)));
    }
  }

  void forward() {
    const Panels queries = pack(gather(op_.q).transposed(), take_slot());
    const Matrix scores = take_tile(DType::F32);
    const Matrix weights = take_tile(kernels_.compute);
    const Matrix sums = take_zeros();
    std::byte* packed_weights = take_slot();
    std::byte* packed_values = take_slot();
    PerQuery maxima;
    maxima.fill(std::numeric_limits<float>::lowest());
    PerQuery totals{};
    PerQuery corrections{};

    for_key_tiles([&](Index key, Index keys) {
      const ScoreTile tile = score_tile(key, keys, queries, scores, weights);
      kernels_.softmax.fold_scores(tile, maxima.data(), totals.data(), corrections.data());
      multiply(by_query(tile.weights, packed_weights),
               pack(head_rows(op_.v, key, keys), packed_values),
               {.out = sums, .addend = sums, .addend_scales = corrections.data()});
    });

    for (Index i = 0; i < count_; ++i) {
      kernels_.row.blend(row_of(sums, i), 1 / totals[i], query_row(op_.out, i), 0, op_.head_size);
      if (op_.log_sum) log_sum(i) = maxima[i] * op_.scale + std::log(totals[i]);
    }
  }

  // Writes the queries' gradient, and adds to dk and dv, which are f32 and [span, head_size].
  void backward(const AttentionBackward& op, const Matrix& dk, const Matrix& dv) {
    const Matrix q = gather(op_.q);
    const Matrix dout = gather(op.dout);
    const Panels q_across = pack(q.transposed(), take_slot());
    const Panels q_down = pack(q, take_slot());
    const Panels dout_across = pack(dout.transposed(), take_slot());
    const Panels dout_down = pack(dout, take_slot());
    const Matrix scores = take_tile(DType::F32);
    const Matrix weights = take_tile(kernels_.compute);
    const Matrix all_dweights = take_tile(DType::F32);
    const Matrix all_dscores = take_tile(kernels_.compute);
    const Matrix dq = take_zeros();
    std::byte* packed_dscores = take_slot();
    std::byte* packed_keys = take_slot();
    PerQuery log_sums{};
    PerQuery deltas{};
    for (Index i = 0; i < count_; ++i) {
      log_sums[i] = log_sum(i);
      deltas[i] = kernels_.row.dot(row_of(dout, i), query_row(op_.out, i), op_.head_size);
    }

    for_key_tiles([&](Index key, Index keys) {
      const ScoreTile tile = score_tile(key, keys, q_across, scores, weights);
      const Matrix dweights = all_dweights.row_range(0, keys);
      const Matrix dscores = all_dscores.row_range(0, keys);
      multiply(by_key(head_rows(op_.v, key, keys)), dout_across, {.out = dweights});
      kernels_.softmax.score_gradient(tile, log_sums.data(), deltas.data(), dweights, dscores);
      add_product(Words::rows_of(tile.weights), dout_down, dv.row_range(key, keys));
      add_product(Words::rows_of(dscores), q_down, dk.row_range(key, keys));
      add_product(by_query(dscores, packed_dscores), pack(head_rows(op_.k, key, keys), packed_keys),
                  dq);
    });

    for (Index i = 0; i < count_; ++i) {
      kernels_.row.blend(row_of(dq, i), 1, query_row(op.dq, i), 0, op_.head_size);
    }
  }

 private:
  Index token(Index i) const { return (first_ + i) / group_; }
  Index head(Index i) const { return key_head_ * group_ + (first_ + i) % group_; }
  float& log_sum(Index i) const { return op_.log_sum.floats(span_.begin + token(i))[head(i)]; }
  Row query_row(const Matrix& matrix, Index i) const {
    return row_of(matrix, span_.begin + token(i), head(i) * op_.head_size);
  }

  Matrix head_rows(const Matrix& matrix, Index key, Index keys) const {
    const Index row = span_.pages.empty()
                          ? span_.begin + key
                          : span_.pages[key / kPageTokens] * kPageTokens + key % kPageTokens;
    return matrix.block(row, keys, key_head_ * op_.head_size, op_.head_size);
  }

  template <class Body>
  void for_key_tiles(const Body& body) const {
    const Index end = positions_.back() + Index{1};
    Index key = op_.window > 0 ? std::max<Index>(positions_.front() + 1 - op_.window, 0) : 0;
    while (key < end) {
      const Index keys = std::min(kPageTokens - key % kPageTokens, end - key);
      body(key, keys);
      key += keys;
    }
  }

  std::byte* take_slot() { return std::exchange(memory_, memory_ + slot_bytes(op_)); }

  Matrix take_tile(DType type) {
    return Matrix::dense(take_slot(), type, kPageTokens, round_up(count_, kernels_.product.lanes));
  }

  Matrix take_zeros() {
    const Matrix zeros = Matrix::dense(take_slot(), DType::F32, count_, op_.head_size);
    std::memset(zeros.data, 0, zeros.size() * sizeof(float));
    return zeros;
  }

  Matrix gather(const Matrix& from) {
    const Matrix rows = Matrix::dense(take_slot(), from.type, count_, op_.head_size);
    for (Index i = 0; i < count_; ++i) {
      std::memcpy(rows.at(i), query_row(from, i).data, storage_bytes(from.type, op_.head_size));
    }
    return rows;
  }

  Panels pack(const Matrix& b, std::byte* memory) const {
    const Panels panels = {memory, word_count(kernels_.compute, b.rows),
                           kernels_.product.panel_width(b.cols)};
    kernels_.product.pack(b, panels);
    return panels;
  }

  // Keys or values as a left operand: in place, unless a head ends in half a word.
  Words by_key(const Matrix& rows) const {
    if (rows.type == DType::F32 || rows.cols % 2 == 0) return Words::rows_of(rows);
    const Panels panels = {spare_, word_count(rows.type, rows.cols), kPageTokens};
    kernels_.product.pack(rows.transposed(), panels);
    return panels.as_left();
  }

  // A tile as the left operand of a sum over its keys. In f32 it already is one.
  Words by_query(const Matrix& tile, std::byte* memory) const {
    if (tile.type == DType::F32) return Panels{tile.data, tile.rows, tile.cols}.as_left();
    const Panels panels = {memory, word_count(tile.type, tile.rows), tile.cols};
    kernels_.product.pack(tile, panels);
    return panels.as_left();
  }

  void multiply(const Words& a, const Panels& b, const Epilogue& epilogue) const {
    const PackedTerm term = {a, b};
    kernels_.product.multiply({&term, 1}, epilogue);
  }

  void add_product(const Words& a, const Panels& b, const Matrix& sums) const {
    multiply(a, b, {.out = sums, .addend = sums});
  }

  ScoreTile score_tile(Index key, Index keys, const Panels& queries, const Matrix& scores,
                       const Matrix& weights) const {
    const bool all_seen = key + keys <= positions_.front() + 1 &&
                          (op_.window == 0 || positions_.back() - key < op_.window);
    const ScoreTile tile = {.scores = scores.row_range(0, keys),
                            .scale = op_.scale,
                            .first_key = key,
                            .positions = all_seen ? nullptr : positions_.data(),
                            .window = op_.window,
                            .weights = weights.row_range(0, keys),
                            .soft_cap = op_.soft_cap / op_.scale};
    multiply(by_key(head_rows(op_.k, key, keys)), queries, {.out = tile.scores});
    if (tile.soft_cap != 0) {
      const Matrix all = Matrix::dense(tile.scores.data, DType::F32, 1, tile.scores.size());
      kernels_.row.activation({Nonlinearity::SoftCap, all, {}, all, tile.soft_cap}, 0);
    }
    return tile;
  }

  const Kernels& kernels_;
  const Attention& op_;
  const Span& span_;
  Index key_head_;
  Index group_;
  Index first_;
  Index count_;
  std::byte* memory_;
  std::byte* spare_ = take_slot();
  std::array<std::int32_t, kQueryBlock> positions_{};
};

}  // namespace

std::size_t AttentionRunner::span_of_task(Index task) const {
  return std::ranges::upper_bound(starts_, task, {}, &Start::task) - starts_.begin() - 1;
}

void AttentionRunner::run(const Attention& op) {
  starts_.clear();
  Start next;
  for (const Span& span : op.spans) {
    starts_.push_back(next);
    next.task += op.key_heads() * block_count(op, span);
  }
  workers_.reserve_own(QueryBlock::kSlots * QueryBlock::slot_bytes(op));
  workers_.pool.run(next.task, [&](Index task, int worker) {
    const std::size_t index = span_of_task(task);
    const Span& span = op.spans[index];
    const Index blocks = block_count(op, span);
    const Index within = task - starts_[index].task;
    QueryBlock(workers_.kernels, op, span, within / blocks, within % blocks, workers_.own(worker))
        .forward();
  });
}

void AttentionRunner::run(const AttentionBackward& op) {
  const Attention& forward = op.forward;
  const Index size = forward.head_size;
  starts_.clear();
  Start next;
  for (const Span& span : forward.spans) {
    starts_.push_back(next);
    const Index tasks = forward.key_heads() * part_count(forward, span);
    next.task += tasks;
    next.row += tasks * span.length;
  }
  workers_.reserve_own(QueryBlock::kSlots * QueryBlock::slot_bytes(forward));
  std::byte* memory = workers_.shared.reserve(storage_bytes(DType::F32, next.row * 2 * size));
  // A task's sums for dk, and beside them for dv.
  const auto partial_sums = [&](std::size_t index, Index within) {
    const Index length = forward.spans[index].length;
    return Matrix::dense(memory, DType::F32, next.row, 2 * size)
        .row_range(starts_[index].row + within * length, length);
  };

  workers_.pool.run(next.task, [&](Index task, int worker) {
    const std::size_t index = span_of_task(task);
    const Span& span = forward.spans[index];
    const Index parts = part_count(forward, span);
    const Index within = task - starts_[index].task;
    const Matrix sums = partial_sums(index, within);
    std::fill_n(sums.floats(), sums.size(), 0.0F);
    for (Index block = within % parts; block < block_count(forward, span); block += parts) {
      QueryBlock(workers_.kernels, forward, span, within / parts, block, workers_.own(worker))
          .backward(op, sums.col_range(0, size), sums.col_range(size, size));
    }
  });

  const auto blend = workers_.kernels.row.blend;
  workers_.for_rows(op.dk.rows, 2 * op.dk.cols, [&](Index row) {
    const auto after = std::ranges::upper_bound(forward.spans, row, {}, &Span::begin);
    const std::size_t index = after - forward.spans.begin() - 1;
    const Index token = row - forward.spans[index].begin;
    const Index parts = part_count(forward, forward.spans[index]);
    for (Index head = 0; head < forward.key_heads(); ++head) {
      const Matrix total = partial_sums(index, head * parts);
      for (Index part = 1; part < parts; ++part) {
        const Matrix sums = partial_sums(index, head * parts + part);
        blend(row_of(sums, token), 1, row_of(total, token), 1, 2 * size);
      }
      blend(row_of(total, token), 1, row_of(op.dk, row, head * size), 0, size);
      blend(row_of(total, token, size), 1, row_of(op.dv, row, head * size), 0, size);
    }
  });
}

}  // namespace graft::cpu
