// Attention of any size and type. A block is one warp, with one head of one token. Its lanes each
// take one of the other tokens for the scores, and then share out the columns for the sums.

#include "backend/cuda/kernels/attention.h"

namespace graft::cuda {
namespace {

/// A vector in shared memory, each value of which belongs to one lane.
class WeightedSum {
 public:
  __device__ WeightedSum(Index offset, Index size)
      : values_(reinterpret_cast<float*>(shared_memory()) + offset), size_(size) {
    for_team_columns(size_, 1, [&](Index col) { values_[col] = 0; });
  }

  /// sum = shrink * sum + the sum over the lanes in `mask` of their `weight` times `row(lane)`.
  template <class RowOf>
  __device__ void add(float shrink, unsigned mask, float weight, const RowOf& row) const {
    __shared__ float weights[kWarp];
    weights[lane()] = weight;
    __syncwarp();
    for_team_columns(size_, 1, [&](Index col) {
      float sum = 0;
      for (int other = 0; other < kWarp; ++other) {
        if ((mask >> other & 1) != 0) sum = fmaf(weights[other], row(other)[col], sum);
      }
      values_[col] = fmaf(values_[col], shrink, sum);
    });
    __syncwarp();
  }

  __device__ void write(const Row& to, float factor) const {
    for_team_columns(size_, 1, [&](Index col) { to.set(col, factor * values_[col]); });
  }

  __device__ void write_remainder(const Row& to, float factor) const {
    for_team_columns(to.count, 1,
                     [&](Index col) { to.set(col, remainder_of(to.type, factor * values_[col])); });
  }

 private:
  float* values_;
  Index size_;
};

struct Heads {
  const Attention& op;
  Index value_size = op.value_size();
  Index group = op.heads() / op.num_kv_heads();

  __device__ Row q(Index token, Index head) const {
    return group_of(op.q, token, head, op.head_size);
  }
  __device__ Row k(Index row, Index kv_head) const {
    return group_of(op.k, row, kv_head, op.head_size);
  }
  __device__ Row v(Index row, Index kv_head) const {
    return group_of(op.v, row, kv_head, value_size);
  }
  __device__ float score(const Row& query, const Row& key) const {
    return soft_capped(op.scale * dot(query, key), op.soft_cap);
  }
};

/// How one query and one key that it sees touch the loss.
struct Meeting {
  float prob = 0;
  /// At their product, before the scale.
  float dscore = 0;
};

__device__ inline Meeting meet(const AttentionGradient& job, const Heads& heads, Index token,
                               Index head, Index key) {
  const Attention& op = heads.op;
  const float score = heads.score(heads.q(token, head), heads.k(key, head / heads.group));
  const float prob = expf(score - load(op.lse, token, head));
  const float dprob =
      dot(group_of(job.op.dout, token, head, heads.value_size), heads.v(key, head / heads.group));
  return {prob, prob * (dprob - job.totals_of(token, head)->mean) * cap_slope(score, op.soft_cap)};
}

}  // namespace

GRAFT_KERNEL_WITH(attend, kWarp) {
  const Attention& op = job.op;
  const Heads heads{op};
  const Index token = blockIdx.x;
  const Index head = blockIdx.y;
  const Index kv_head = head / heads.group;
  const Span& span = span_of(op.spans, token);
  const Index position = span.past + token - span.begin;
  const KeyRange keys(first_key(op, position), position + 1, job.splits);

  const WeightedSum out(0, heads.value_size);
  float max = kNoScore;
  float sum = 0;
  for (Index first = keys.first / kWarp * kWarp; first < keys.end; first += kWarp) {
    const Index key = first + lane();
    const bool sees = key >= keys.first && key < keys.end && is_selected(op.selection, token, key);
    const unsigned seen = __ballot_sync(kAllLanes, sees);
    if (seen == 0) continue;
    const Index first_row = span.key_row(first);
    const float score =
        sees ? heads.score(heads.q(token, head), heads.k(first_row + lane(), kv_head)) : -INFINITY;
    const float new_max = fmaxf(max, warp_max(score));
    const float shrink = expf(max - new_max);
    const float term = expf(score - new_max);
    max = new_max;
    sum = fmaf(sum, shrink, term);
    out.add(shrink, seen, term, [&](int other) { return heads.v(first_row + other, kv_head); });
  }
  const SplitResult result(job, token, head, max, warp_sum(sum), lane() == 0);
  out.write(result.out, result.end.factor);
  out.write_remainder(result.remainder, result.end.factor);
}

// A team for each token and head. The splits' log-sums are the scores of one more softmax.
GRAFT_KERNEL(merge_splits) {
  const Attention& op = job.op;
  const Index token = team_item() / op.heads();
  const Index head = team_item() % op.heads();
  if (token >= op.q.rows) return;
  const Row scores = group_of(job.lse, token, head, job.splits);
  float max = kNoScore;
  float sum = 0;
  for (int split = 0; split < job.splits; ++split) max = fmaxf(max, scores[split]);
  for (int split = 0; split < job.splits; ++split) sum += expf(scores[split] - max);
  const SoftmaxEnd end(max, sum, sink_of(op, head));
  if (op.lse && thread() == 0) store(op.lse, token, head, end.lse);
  const Index size = op.value_size();
  const Row remainder = remainder_row(op, token, head, size);
  for_team_columns(size, 1, [&](Index col) {
    float value = 0;
    for (int split = 0; split < job.splits; ++split) {
      const float part = group_of(job.out, token, head * job.splits + split, size)[col];
      value = fmaf(expf(scores[split] - max), part, value);
    }
    group_of(op.out, token, head, size).set(col, end.factor * value);
    if (op.remainder) remainder.set(col, remainder_of(remainder.type, end.factor * value));
  });
}

// A small team for each token and head.
GRAFT_KERNEL(query_totals) {
  const Attention& op = job.op.forward;
  const int heads = job.heads.keys * job.heads.group;
  const Index token = team_item() / heads;
  const Index head = team_item() % heads;
  const bool inside = token < op.q.rows;
  const Index size = job.heads.value_size;
  float mean = 0;
  for_team_columns(inside ? size : 0, kRun, [&](Index col) {
    const Run dout = group_of(job.op.dout, token, head, size).run(col);
    mean = add_products(mean, dout, group_of(op.out, token, head, size).run(col));
    if (op.remainder)
      mean = add_products(mean, dout, remainder_row(op, token, head, size).run(col));
  });
  mean = team_sum(mean);
  if (!inside || thread() != 0) return;
  const float lse = load(op.lse, token, head);
  // A query that sees nothing has only scores of -infinity.
  *job.totals_of(token, head) = {lse == -INFINITY ? 0 : lse * kLog2E, mean};
  if (job.dsinks) store(job.dsinks, token, head, -mean * expf(sink_of(op, head) - lse));
}

GRAFT_KERNEL_WITH(query_gradient, kWarp) {
  const Attention& op = job.op.forward;
  const Heads heads{op};
  const Index token = blockIdx.x;
  const Index head = blockIdx.y;
  const Span& span = span_of(op.spans, token);
  const Index begin = span.first_key_row();
  const Index position = span.past + token - span.begin;
  const WeightedSum dq(0, op.head_size);
  for (Index first = begin + first_key(op, position); first <= begin + position; first += kWarp) {
    const Index key = first + lane();
    const bool sees = key <= begin + position && is_selected(op.selection, token, key - begin);
    const Meeting meeting = sees ? meet(job, heads, token, head, key) : Meeting{};
    dq.add(1, __ballot_sync(kAllLanes, sees), meeting.dscore,
           [&](int other) { return heads.k(first + other, head / heads.group); });
  }
  dq.write(group_of(job.op.dq, token, head, op.head_size), op.scale);
}

GRAFT_KERNEL_WITH(key_gradient, kWarp) {
  const Attention& op = job.op.forward;
  const Heads heads{op};
  const Index key = blockIdx.x;
  const Index kv_head = blockIdx.y;
  const Span& span = op.spans[last_at_most(std::ssize(op.spans), key,
                                           [&](Index i) { return op.spans[i].first_key_row(); })];
  const Index position = key - span.first_key_row();
  const Index start = span.begin + imax(position - span.past, 0);
  const Index end = span.begin + end_of_queries(op, span, position) - span.past;
  const WeightedSum dk(0, op.head_size);
  const WeightedSum dv(op.head_size, heads.value_size);
  for (Index head = kv_head * heads.group; head < (kv_head + 1) * heads.group; ++head) {
    for (Index first = start; first < end; first += kWarp) {
      const Index token = first + lane();
      const bool sees = token < end && is_selected(op.selection, token, position);
      const Meeting meeting = sees ? meet(job, heads, token, head, key) : Meeting{};
      const unsigned seen = __ballot_sync(kAllLanes, sees);
      dk.add(1, seen, meeting.dscore, [&](int other) { return heads.q(first + other, head); });
      dv.add(1, seen, meeting.prob, [&](int other) {
        return group_of(job.op.dout, first + other, head, heads.value_size);
      });
    }
  }
  dk.write(group_of(job.op.dk, key, kv_head, op.head_size), op.scale);
  dv.write(group_of(job.op.dv, key, kv_head, heads.value_size), 1);
}

}  // namespace graft::cuda
