#include "backend/cpu/attention.h"

#include <cmath>
#include <cstring>

#include "backend/cpu/attention_keys.h"
#include "backend/cpu/query_blocks.h"

namespace graft::cpu {
namespace {

Index block_count(const Attention& op, const Span& span) {
  return ceil_div(span.length * group_size(op), kQueryBlock);
}

// The backward pass deals a long span's blocks out to several tasks, each with its own sums for
// the keys. Their number must not follow the threads, or the result's bits would.
Index backward_parts(const Attention& op, const Span& span) {
  constexpr Index kTokensPerPart = 256;
  constexpr Index kTasksPerSpan = 16;
  return std::clamp<Index>(span.length / kTokensPerPart, 1,
                           ceil_div(kTasksPerSpan, op.num_kv_heads()));
}

// The same for the pages of a long past that few blocks read, as when all heads share one KV head.
Index forward_parts(const Attention& op, const Span& span) {
  constexpr Index kGemmsPerPart = Index{1} << 23;
  constexpr Index kTasksPerSpan = 64;
  if (span.length == 0) return 1;
  if (TokenAttention::suits(op, span)) return TokenAttention::parts(op, span);
  const Index keys = span.past - first_key(op, span.past);
  const Index queries = std::min(round_up(span.length * group_size(op), 16), kQueryBlock);
  const Index worthwhile = keys * queries * (op.head_size + op.value_size()) / kGemmsPerPart;
  const Index wanted = kTasksPerSpan / (op.num_kv_heads() * block_count(op, span));
  return std::max<Index>(std::min({worthwhile, wanted, keys / kPageTokens}), 1);
}

bool has_partial_sums(const Attention& op, const Span& span) {
  return TokenAttention::suits(op, span) || forward_parts(op, span) > 1;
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

}  // namespace

std::size_t AttentionRunner::span_of_task(Index task) const {
  return std::ranges::upper_bound(starts_, task, {}, &Start::task) - starts_.begin() - 1;
}

void AttentionRunner::run(const Attention& op) {
  workers_.reserve_own(std::max(QueryBlocks::bytes(op), TokenAttention::bytes(op)));
  for (std::span<const Span> left = op.spans; !left.empty();) {
    left = left.subspan(run_some(op, left));
  }
}

std::size_t AttentionRunner::run_some(const Attention& op, std::span<const Span> spans) {
  constexpr Index kPartialBytes = Index{8} << 20;
  const Index width = op.value_size() + kSoftmaxCols;
  // Blocks go together as far as that leaves each thread enough tasks to even out their lengths.
  constexpr Index kTasksPerThread = 8;
  const Index all_blocks = op.q.rows * op.heads() / kQueryBlock;
  const Index together = std::clamp<Index>(all_blocks / (kTasksPerThread * workers_.pool.size()), 1,
                                           QueryBlocks::max_count(op));
  const auto group_count = [&](const Span& span) {
    return ceil_div(block_count(op, span), together);
  };
  starts_.clear();
  Start next;
  for (const Span& span : spans) {
    if (storage_bytes(DType::F32, next.row * width) >= kPartialBytes) break;
    starts_.push_back(next);
    const Index parts = forward_parts(op, span);
    next.task +=
        parts * (TokenAttention::suits(op, span) ? 1 : op.num_kv_heads() * group_count(span));
    if (has_partial_sums(op, span)) next.row += span.length * op.heads() * parts;
  }
  const Matrix partial =
      Matrix::dense(workers_.shared.reserve(storage_bytes(DType::F32, next.row * width)),
                    DType::F32, next.row, width);

  workers_.pool.run(next.task, [&](Index task, int worker) {
    const std::size_t index = span_of_task(task);
    const Span& span = spans[index];
    const Index groups = group_count(span);
    const Index parts = forward_parts(op, span);
    const Index within = task - starts_[index].task;
    if (TokenAttention::suits(op, span)) {
      Matrix own = partial.row_range(starts_[index].row + within, op.heads());
      own.row_stride *= parts;
      return token_.run(op, span, within, own, workers_.own(worker));
    }
    const Index first = within % groups * together;
    const QueryBlocks blocks{.kernels = workers_.kernels,
                             .op = op,
                             .span = span,
                             .kv_head = within / groups / parts,
                             .first = first,
                             .end = std::min(first + together, block_count(op, span)),
                             .memory = workers_.own(worker)};
    blocks.forward(within / groups % parts, parts,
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
    const Index tasks = forward.num_kv_heads() * backward_parts(forward, span);
    next.task += tasks;
    next.row += tasks * span.key_count();
  }
  workers_.reserve_own(QueryBlocks::bytes(forward));
  const Index partial_bytes = storage_bytes(DType::F32, next.row * width);
  const Index sink_bytes = op.dsinks ? storage_bytes(DType::F32, forward.lse.size()) : 0;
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
  // side then computes the scores, which makes seven GEMMs of five.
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
    const BackwardPart work =
        keys ? BackwardPart{pieces == 1, true, way, ways} : BackwardPart{.keys = false};
    const Matrix sums = partial_sums(index, within);
    for (Index key = 0; keys && key < sums.rows; ++key) {
      if (work.has_page_of(key)) std::memset(sums.floats(key), 0, width * sizeof(float));
    }
    const Index end = block_count(forward, span);
    QueryBlocks blocks{.kernels = workers_.kernels,
                       .op = forward,
                       .span = span,
                       .kv_head = within / parts,
                       .first = within % parts + (keys ? 0 : way * parts),
                       .step = keys ? parts : ways * parts,
                       .memory = workers_.own(worker)};
    for (; blocks.first < end; blocks.first = blocks.end) {
      blocks.end = std::min(blocks.first + QueryBlocks::max_count(forward) * blocks.step, end);
      blocks.backward(op, work, sums.col_range(0, size), sums.col_range(size, value_size),
                      sink_terms);
    }
  });

  const auto blend = workers_.kernels.row.blend;
  workers_.for_rows(op.dk.rows, op.dk.cols + op.dv.cols, [&](Index row) {
    const auto after = std::ranges::upper_bound(forward.spans, row, {}, &Span::first_key_row);
    const std::size_t index = after - forward.spans.begin() - 1;
    const Index token = row - forward.spans[index].first_key_row();
    const Index parts = backward_parts(forward, forward.spans[index]);
    for (Index head = 0; head < forward.num_kv_heads(); ++head) {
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
