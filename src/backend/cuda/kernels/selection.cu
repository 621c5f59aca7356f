#include "backend/cuda/kernels/ranking.h"

namespace graft::cuda {
namespace {

/// A token, and how many of its sequence's positions end with it.
struct Query {
  const Span& span;
  Index seen;

  __device__ Query(const GroupedKeys& grouped, Index row)
      : span(span_of(grouped.spans, row)), seen(span.past + row - span.begin + 1) {}
};

}  // namespace

// A warp for each token, which has work if it ends a group. Shared memory holds the mean.
GRAFT_KERNEL_WITH(pool_keys, kWarp) {
  const GroupedKeys& grouped = job.grouped;
  const Query token(grouped, blockIdx.x);
  if (token.seen % grouped.group != 0) return;
  const Index first = token.seen - grouped.group;
  const Index size = grouped.keys.cols;
  auto* key = reinterpret_cast<float*>(shared_memory());
  float squares = 0;
  for_team_columns(size, 1, [&](Index col) {
    float sum = 0;
    for (Index position = first; position < token.seen; ++position) {
      sum += load(grouped.keys, token.span.key_row(position), col);
    }
    key[col] = sum / static_cast<float>(grouped.group);
    squares = fmaf(key[col], key[col], squares);
  });
  const float inverse = 1 / sqrtf(warp_sum(squares) / static_cast<float>(size) + job.epsilon);
  __syncwarp();
  const auto normalized = [&](Index col) {
    return key[col] * inverse * (job.offset + load(job.weight, 0, col));
  };
  const Index pairs = std::ssize(job.frequencies);
  for_team_columns(size, 1, [&](Index col) {
    float value = normalized(col);
    if (col < 2 * pairs) {
      const double angle = static_cast<float>(first) * job.frequencies[col % pairs];
      const float other = col < pairs ? -normalized(col + pairs) : normalized(col - pairs);
      value = job.magnitude * static_cast<float>(value * cos(angle) + other * sin(angle));
    }
    store(grouped.keys, token.span.key_row(token.seen - 1), col, value);
  });
}

// A thread for each query and group.
GRAFT_KERNEL(score_groups) {
  const GroupedKeys& grouped = job.op.grouped;
  const Place place = own_place(job.scores.rows, job.scores.cols);
  if (!place.inside) return;
  const Index row = job.first_row + place.row;
  const Query query(grouped, row);
  const Index whole = query.seen / grouped.group;
  if (place.col >= whole || whole <= job.op.budget) return;
  const Row key = row_of(grouped.keys, grouped.group_row(query.span, place.col));
  float sum = 0;
  for (Index head = 0; head < job.op.queries.cols / key.count; ++head) {
    sum += fmaxf(0, dot(group_of(job.op.queries, row, head, key.count), key));
  }
  store(job.scores, place.row, place.col, sum);
}

// A warp for each query.
GRAFT_KERNEL_WITH(choose_groups, kWarp) {
  static_assert(SelectGroups::kWordBits == kWarp);
  const SelectGroups& op = job.op;
  const Index row = job.first_row + blockIdx.x;
  const Query query(op.grouped, row);
  const Index whole = query.seen / op.grouped.group;
  auto* words = reinterpret_cast<std::uint32_t*>(op.words.at(row));
  const auto unfinished = [&](Index word) {
    return query.seen % op.grouped.group != 0 && whole / kWarp == word ? 1U << whole % kWarp : 0U;
  };
  const auto rank = [&](Index group) {
    return whole <= op.budget ? 1U : rank_of(load(job.scores, blockIdx.x, group));
  };
  for_best(whole, op.budget, rank, [&](Index group, unsigned chosen) {
    if (lane() == 0) words[group / kWarp] = chosen | unfinished(group / kWarp);
  });
  for (Index word = ceil_div(whole, kWarp) + lane(); word < op.words.cols; word += kWarp) {
    words[word] = unfinished(word);
  }
}

}  // namespace graft::cuda
