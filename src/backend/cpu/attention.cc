#include "backend/cpu/attention.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "backend/cpu/attention_keys.h"

namespace graft::cpu {
namespace {

using PerQuery = std::array<float, kQueryBlock>;

Index group_size(const Attention& op) { return op.heads() / op.key_heads(); }

Index block_count(const Attention& op, const Span& span) {
  return ceil_div(span.length * group_size(op), kQueryBlock);
}

// The backward pass deals a long span's blocks out to several tasks, each with its own sums for
// the keys. Their number must not follow the threads, or the result's bits would.
Index backward_parts(const Attention& op, const Span& span) {
  constexpr Index kTokensPerPart = 256;
  constexpr Index kTasksPerSpan = 16;
  return std::clamp<Index>(span.length / kTokensPerPart, 1,
                           ceil_div(kTasksPerSpan, op.key_heads()));
}

// The same for the pages of a long past that few blocks read, as when all heads share one key head.
Index forward_parts(const Attention& op, const Span& span) {
  constexpr Index kProductsPerPart = Index{1} << 23;
  constexpr Index kTasksPerSpan = 64;
  if (span.length == 0) return 1;
  if (TokenAttention::suits(op, span)) return TokenAttention::parts(op, span);
  const Index keys = span.past - first_key(op, span.past);
  const Index queries = std::min(round_up(span.length * group_size(op), 16), kQueryBlock);
  const Index worthwhile = keys * queries * (op.head_size + op.value_size()) / kProductsPerPart;
  const Index wanted = kTasksPerSpan / (op.key_heads() * block_count(op, span));
  return std::max<Index>(std::min({worthwhile, wanted, keys / kPageTokens}), 1);
}

bool has_partial_sums(const Attention& op, const Span& span) {
  return TokenAttention::suits(op, span) || forward_parts(op, span) > 1;
}

// What a query has made of some keys. In a row of partial sums these follow the values.
struct Softmax {
  float max = 0;
  float total = 0;
};
constexpr Index kSoftmaxCols = 2;

// A query that saw nothing gives zeros.
void write_output(const Kernels& kernels, const Attention& op, Index row, Index head, Row sums,
                  Softmax softmax) {
  float top = softmax.max * op.scale;
  float kept = 1;
  if (op.sinks) {
    const float sink = op.sinks.floats()[head];
    if (sink > top) kept = std::exp(std::exchange(top, sink) - sink);
    softmax.total = kept * softmax.total + std::exp(sink - top);
  }
  const Index size = op.value_size();
  kernels.row.blend(sums, softmax.total == 0 ? 0 : kept / softmax.total,
                    row_of(op.out, row, head * size), 0, size);
  if (op.log_sum) op.log_sum.floats(row)[head] = top + std::log(softmax.total);
}

// Adds a query's parts to the first, in their order.
void join_parts(const Kernels& kernels, const Attention& op, Index row, Index head,
                const Matrix& parts) {
  const Index size = op.value_size();
  const auto softmax_of = [&](Index i) {
    return Softmax{parts.floats(i)[size], parts.floats(i)[size + 1]};
  };
  Softmax all = softmax_of(0);
  for (Index i = 1; i < parts.rows; ++i) {
    const Softmax own = softmax_of(i);
    const float max = std::max(all.max, own.max);
    const float before = std::exp((all.max - max) * op.scale);
    const float added = std::exp((own.max - max) * op.scale);
    kernels.row.blend(row_of(parts, i), added, row_of(parts, 0), before, size);
    all = {max, before * all.total + added * own.total};
  }
  write_output(kernels, op, row, head, row_of(parts, 0), all);
}

// Which of its gradients a task takes from a block of queries. Each sum keeps its order under any
// such division, so this one may follow the threads.
struct BackwardShare {
  bool queries = true;
  bool keys = true;
  // Of each `ways` pages, the one at `way`.
  Index way = 0;
  Index ways = 1;

  bool has_page_of(Index key) const { return key / kPageTokens % ways == way; }
};

// Up to kQueryBlock queries that read one key head. Taking all heads of a token before the next
// token shares the keys among them, and wastes less above the diagonal.
class QueryBlock {
 public:
  static constexpr Index kSlots = 16;
  static Index slot_bytes(const Attention& op) {
    return round_up(std::max(op.head_size, op.value_size()), kQueryBlock) * kQueryBlock *
           kWordBytes;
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
        value_size_(op.value_size()),
        slot_bytes_(slot_bytes(op)),
        memory_(memory),
        keys_(op, span, group_, first_, count_) {
    Place place = {span.begin + first_ / group_, key_head * group_ + first_ % group_};
    for (Index i = 0; i < count_; ++i) {
      places_[i] = place;
      if (++place.head == (key_head + 1) * group_) place = {place.row + 1, key_head * group_};
    }
  }

  // With several parts it writes `partial`, which has a row for each of the span's tokens, heads
  // and parts.
  void forward(Index part, Index parts, const Matrix& partial) {
    const Panels queries = pack(gather(op_.q, op_.head_size).transposed(), take_slot());
    const Matrix scores = take_tile(DType::F32);
    const Matrix sums = take_zeros(value_size_);
    std::byte* weights = take_slot();
    std::byte* packed_values = take_slot();
    PerQuery maxima;
    maxima.fill(std::numeric_limits<float>::lowest());
    PerQuery totals{};
    PerQuery corrections{};

    fetch(op_.out, value_size_);
    keys_.for_tiles(part, parts, [&](const KeyTile& keys) {
      kernels_.softmax.fold_scores(score_tile(keys, queries, scores),
                                   {maxima.data(), totals.data(), corrections.data()}, weights);
      multiply(by_query(weights), pack(head_rows(op_.v, value_size_, keys), packed_values),
               {.out = sums, .addend = sums, .addend_scales = corrections.data()});
    });

    for (Index i = 0; i < count_; ++i) {
      const auto [row, head] = places_[i];
      if (parts == 1) {
        write_output(kernels_, op_, row, head, row_of(sums, i), {maxima[i], totals[i]});
        continue;
      }
      float* own = partial.floats(((row - span_.begin) * op_.heads() + head) * parts + part);
      std::copy_n(sums.floats(i), value_size_, own);
      own[value_size_] = maxima[i];
      own[value_size_ + 1] = totals[i];
    }
  }

  // Does `share` of this: writes the queries' gradient, and adds to dk and dv, which are f32 and
  // one head of the span.
  // `sink_terms`, if given, gets each token's and head's term of the sinks' gradient.
  void backward(const AttentionBackward& op, const BackwardShare& share, const Matrix& dk,
                const Matrix& dv, const Matrix& sink_terms) {
    const Matrix q = gather(op_.q, op_.head_size);
    const Matrix dout = gather(op.dout, value_size_);
    fetch(op_.out, value_size_);
    const Panels q_across = pack(q.transposed(), take_slot());
    const Panels q_down = pack(q, take_slot());
    const Panels dout_across = pack(dout.transposed(), take_slot());
    const Panels dout_down = pack(dout, take_slot());
    const Matrix scores = take_tile(DType::F32);
    const Matrix weights = take_tile(kernels_.compute);
    const Matrix dweights = take_tile(DType::F32);
    const Matrix dscores = take_tile(kernels_.compute);
    const Matrix dq = take_zeros(op_.head_size);
    std::byte* dscore_panel = kernels_.compute == DType::F32 ? dscores.data : take_slot();
    std::byte* packed_keys = take_slot();
    PerQuery log_sums{};
    PerQuery deltas{};
    for (Index i = 0; i < count_; ++i) {
      const auto [row, head] = places_[i];
      // That of a query that saw nothing is minus infinity, like all its scores.
      log_sums[i] = std::max(op_.log_sum.floats(row)[head], std::numeric_limits<float>::lowest());
      deltas[i] =
          kernels_.row.dot(row_of(dout, i), query_row(op_.out, value_size_, i), value_size_);
      if (!sink_terms || !share.queries) continue;
      sink_terms.floats(row)[head] = -std::exp(op_.sinks.floats()[head] - log_sums[i]) * deltas[i];
    }

    if (share.queries) fetch(op.dq, op_.head_size);
    keys_.for_tiles(0, 1, [&](const KeyTile& keys) {
      if (!share.has_page_of(keys.first)) return;
      const ScoreTile tile = score_tile(keys, q_across, scores);
      multiply(by_key(head_rows(op_.v, value_size_, keys)), dout_across,
               {.out = dweights.row_range(0, keys.count)});
      kernels_.softmax.score_gradient(tile, {log_sums.data(), deltas.data(), dweights.floats(),
                                             weights.data, dscores.data, dscore_panel});
      if (share.keys) {
        add_product(Words::rows_of(weights), dout_down, dv.row_range(keys.first, keys.count));
        add_product(Words::rows_of(dscores), q_down, dk.row_range(keys.first, keys.count));
      }
      if (!share.queries) return;
      add_product(by_query(dscore_panel), pack(head_rows(op_.k, op_.head_size, keys), packed_keys),
                  dq);
    });

    for (Index i = 0; share.queries && i < count_; ++i) {
      kernels_.row.blend(row_of(dq, i), 1, query_row(op.dq, op_.head_size, i), 0, op_.head_size);
    }
  }

 private:
  struct Place {
    Index row = 0;
    Index head = 0;
  };

  Row query_row(const Matrix& matrix, Index size, Index i) const {
    return row_of(matrix, places_[i].row, places_[i].head * size);
  }

  Matrix head_rows(const Matrix& matrix, Index size, const KeyTile& keys) const {
    return matrix.block(span_.key_row(keys.first), keys.count, key_head_ * size, size);
  }

  std::byte* take_slot() { return std::exchange(memory_, memory_ + slot_bytes_); }

  Matrix take_tile(DType type) {
    return Matrix::dense(take_slot(), type, kPageTokens, kQueryBlock)
        .col_range(0, round_up(count_, kernels_.product.lanes));
  }

  Matrix take_zeros(Index size) {
    const Matrix zeros = Matrix::dense(take_slot(), DType::F32, count_, size);
    std::memset(zeros.data, 0, zeros.size() * sizeof(float));
    return zeros;
  }

  // A head's rows are too short for the processor to fetch them ahead by itself.
  void fetch(const Matrix& matrix, Index size) const {
    for (Index i = 0; i < count_; ++i) {
      const std::byte* row = query_row(matrix, size, i).data;
      for (Index at = 0; at < float_bytes(matrix.type, size); at += 64)
        __builtin_prefetch(row + at, 0, 2);
    }
  }

  Matrix gather(const Matrix& from, Index size) {
    fetch(from, size);
    const Matrix rows = Matrix::dense(take_slot(), from.type, count_, size);
    for (Index i = 0; i < count_; ++i) {
      std::memcpy(rows.at(i), query_row(from, size, i).data, float_bytes(from.type, size));
    }
    return rows;
  }

  Panels pack(const Matrix& b, std::byte* memory) const {
    const Panels panels = {memory, word_count(kernels_.compute, b.rows),
                           kernels_.product.panel_width(b.cols)};
    kernels_.product.pack(b, panels);
    return panels;
  }

  // Keys or values as a left operand: in place, unless they must be widened or a head ends in half
  // a word.
  Words by_key(const Matrix& rows) const {
    if (rows.type != kernels_.compute) {
      const Matrix wide = Matrix::dense(spare_, kernels_.compute, rows.rows, rows.cols);
      for (Index i = 0; i < rows.rows; ++i) {
        kernels_.row.blend(row_of(rows, i), 1, row_of(wide, i), 0, rows.cols);
      }
      return Words::rows_of(wide);
    }
    if (rows.type == DType::F32 || rows.cols % 2 == 0) return Words::rows_of(rows);
    const Panels panels = {spare_, word_count(rows.type, rows.cols), kPageTokens};
    kernels_.product.pack(rows.transposed(), panels);
    return panels.as_left();
  }

  // A softmax's panel as the left operand of a sum over its keys.
  static Words by_query(std::byte* panel) { return Panels{panel, 0, kQueryBlock}.as_left(); }

  void multiply(const Words& a, const Panels& b, const Epilogue& epilogue) const {
    const PackedTerm term = {a, b};
    kernels_.product.multiply({&term, 1}, epilogue);
  }

  void add_product(const Words& a, const Panels& b, const Matrix& sums) const {
    multiply(a, b, {.out = sums, .addend = sums});
  }

  ScoreTile score_tile(const KeyTile& keys, const Panels& queries, const Matrix& scores) const {
    const ScoreTile tile = {.scores = scores.row_range(0, keys.count),
                            .scale = op_.scale,
                            .seen = keys.seen,
                            .soft_cap = op_.soft_cap / op_.scale};
    multiply(by_key(head_rows(op_.k, op_.head_size, keys)), queries, {.out = tile.scores});
    for (Index key = 0; tile.soft_cap != 0 && key < keys.count; ++key) {
      kernels_.row.activation({Nonlinearity::SoftCap, scores, {}, scores, tile.soft_cap}, key);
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
  Index value_size_;
  Index slot_bytes_;
  std::byte* memory_;
  std::byte* spare_ = take_slot();
  VisibleKeys keys_;
  std::array<Place, kQueryBlock> places_;
};

}  // namespace

std::size_t AttentionRunner::span_of_task(Index task) const {
  return std::ranges::upper_bound(starts_, task, {}, &Start::task) - starts_.begin() - 1;
}

void AttentionRunner::run(const Attention& op) {
  workers_.reserve_own(
      std::max(QueryBlock::kSlots * QueryBlock::slot_bytes(op), TokenAttention::bytes(op)));
  for (std::span<const Span> left = op.spans; !left.empty();) {
    left = left.subspan(run_some(op, left));
  }
}

std::size_t AttentionRunner::run_some(const Attention& op, std::span<const Span> spans) {
  constexpr Index kPartialBytes = Index{8} << 20;
  const Index width = op.value_size() + kSoftmaxCols;
  starts_.clear();
  Start next;
  for (const Span& span : spans) {
    if (storage_bytes(DType::F32, next.row * width) >= kPartialBytes) break;
    starts_.push_back(next);
    const Index parts = forward_parts(op, span);
    next.task +=
        parts * (TokenAttention::suits(op, span) ? 1 : op.key_heads() * block_count(op, span));
    if (has_partial_sums(op, span)) next.row += span.length * op.heads() * parts;
  }
  const Matrix partial =
      Matrix::dense(workers_.shared.reserve(storage_bytes(DType::F32, next.row * width)),
                    DType::F32, next.row, width);

  workers_.pool.run(next.task, [&](Index task, int worker) {
    const std::size_t index = span_of_task(task);
    const Span& span = spans[index];
    const Index blocks = block_count(op, span);
    const Index parts = forward_parts(op, span);
    const Index within = task - starts_[index].task;
    if (TokenAttention::suits(op, span)) {
      Matrix own = partial.row_range(starts_[index].row + within, op.heads());
      own.row_stride *= parts;
      return token_.run(op, span, within, own, workers_.own(worker));
    }
    QueryBlock(workers_.kernels, op, span, within / blocks / parts, within % blocks,
               workers_.own(worker))
        .forward(within / blocks % parts, parts,
                 partial.row_range(starts_[index].row, next.row - starts_[index].row));
  });

  for (std::size_t index = 0; index < starts_.size(); ++index) {
    const Span& span = spans[index];
    const Index parts = forward_parts(op, span);
    if (!has_partial_sums(op, span)) continue;
    workers_.for_rows(span.length * op.heads(), parts * width, [&](Index query) {
      join_parts(workers_.kernels, op, span.begin + query / op.heads(), query % op.heads(),
                 partial.row_range(starts_[index].row + query * parts, parts));
    });
  }
  return starts_.size();
}

void AttentionRunner::run(const AttentionBackward& op) {
  const Attention& forward = op.forward;
  const Index size = forward.head_size;
  const Index value_size = forward.value_size();
  const Index width = size + value_size;
  starts_.clear();
  Start next;
  for (const Span& span : forward.spans) {
    starts_.push_back(next);
    const Index tasks = forward.key_heads() * backward_parts(forward, span);
    next.task += tasks;
    next.row += tasks * span.key_count();
  }
  workers_.reserve_own(QueryBlock::kSlots * QueryBlock::slot_bytes(forward));
  const Index partial_bytes = storage_bytes(DType::F32, next.row * width);
  const Index sink_bytes = op.dsinks ? storage_bytes(DType::F32, forward.log_sum.size()) : 0;
  std::byte* memory = workers_.shared.reserve(partial_bytes + sink_bytes);
  const Matrix sink_terms =
      op.dsinks ? Matrix::dense(memory + partial_bytes, DType::F32, forward.q.rows, forward.heads())
                : Matrix{};
  // A task's sums for dk, and beside them for dv.
  const auto partial_sums = [&](std::size_t index, Index within) {
    const Index length = forward.spans[index].key_count();
    return Matrix::dense(memory, DType::F32, next.row, width)
        .row_range(starts_[index].row + within * length, length);
  };

  // With threads to spare, `ways` tasks take the keys' gradients and as many the queries'. Each
  // side then computes the scores, which makes seven products of five.
  const Index spare = workers_.pool.size() / std::max<Index>(next.task, 1);
  const Index ways = std::max<Index>(spare, 1);
  const Index pieces = spare > 1 ? 2 * ways : 1;
  workers_.pool.run(next.task * pieces, [&](Index piece, int worker) {
    const Index task = piece / pieces;
    const std::size_t index = span_of_task(task);
    const Span& span = forward.spans[index];
    const Index parts = backward_parts(forward, span);
    const Index within = task - starts_[index].task;
    const Index way = piece % ways;
    const bool keys = piece % pieces < ways;
    const BackwardShare share =
        keys ? BackwardShare{pieces == 1, true, way, ways} : BackwardShare{.keys = false};
    const Matrix sums = partial_sums(index, within);
    for (Index key = 0; keys && key < sums.rows; ++key) {
      if (share.has_page_of(key)) std::memset(sums.floats(key), 0, width * sizeof(float));
    }
    for (Index block = within % parts + (keys ? 0 : way * parts);
         block < block_count(forward, span); block += keys ? parts : ways * parts) {
      QueryBlock(workers_.kernels, forward, span, within / parts, block, workers_.own(worker))
          .backward(op, share, sums.col_range(0, size), sums.col_range(size, value_size),
                    sink_terms);
    }
  });

  const auto blend = workers_.kernels.row.blend;
  workers_.for_rows(op.dk.rows, op.dk.cols + op.dv.cols, [&](Index row) {
    const auto after = std::ranges::upper_bound(forward.spans, row, {}, &Span::first_key_row);
    const std::size_t index = after - forward.spans.begin() - 1;
    const Index token = row - forward.spans[index].first_key_row();
    const Index parts = backward_parts(forward, forward.spans[index]);
    for (Index head = 0; head < forward.key_heads(); ++head) {
      const Matrix total = partial_sums(index, head * parts);
      for (Index part = 1; part < parts; ++part) {
        const Matrix sums = partial_sums(index, head * parts + part);
        blend(row_of(sums, token), 1, row_of(total, token), 1, width);
      }
      blend(row_of(total, token), 1, row_of(op.dk, row, head * size), 0, size);
      blend(row_of(total, token, size), 1, row_of(op.dv, row, head * value_size), 0, value_size);
    }
  });

  workers_.for_rows(op.dsinks.cols, sink_terms.rows, [&](Index head) {
    double sum = 0;
    for (Index row = 0; row < sink_terms.rows; ++row) sum += sink_terms.floats(row)[head];
    op.dsinks.floats()[head] += static_cast<float>(sum);
  });
}

}  // namespace graft::cpu
