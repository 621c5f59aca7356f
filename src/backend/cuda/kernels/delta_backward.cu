// The delta rule's backward pass keeps no memory for each token. It sweeps the columns for the
// errors and their gradients, and then the rows for the queries' and keys'.
//
// With S the faded memory that token t reads, and G the gradient of the memory that it leaves, from
// later tokens alone, the gradient of its log(kept) is that of the next token's plus
//
//     q S dout - k S derror - k G correction
//
// The sum starts anew at each snapshot, so that its roundings do not build up.

#include "backend/cuda/kernels/delta_line.h"

namespace graft::cuda {
namespace {

/// One head of the tensors that have a row for each token.
struct Head {
  const DeltaGradient& job;
  Index head;
  const DeltaRule& op = job.op.forward;
  Index keys = op.key_size;
  Index values = op.value_size();
  Index key_head = op.key_head(head);

  __device__ Row q(Index row) const { return group_of(job.work.q, row, key_head, keys); }
  __device__ Row k(Index row) const { return group_of(job.work.k, row, key_head, keys); }
  __device__ Row by_key(const Matrix& m, Index row) const { return group_of(m, row, head, keys); }
  __device__ Row by_value(const Matrix& m, Index row) const {
    return group_of(m, row, head, values);
  }
  __device__ float kept(Index row) const { return *floats(job.work.kept, row, head); }
  __device__ float strength(Index row) const { return *floats(job.work.strength, row, head); }

  template <int Share>
  __device__ Line<Share> line(const Matrix& m, Index row, Index ahead) const {
    prefetch_head(m, row + ahead, head, values);
    return Line<Share>::read(by_value(m, row));
  }
};

__device__ inline Index anchor_row(Index row) { return row / DeltaRule::kSnapshotTokens - 1; }

}  // namespace

// blockIdx.x is the span.
GRAFT_KERNEL_WITH(delta_columns_backward, kDeltaThreads, 4) {
  const Head own{job, blockIdx.y};
  const Span& span = own.op.spans[blockIdx.x];
  const LinePlace place(own.values);
  if (place.warp_is_idle) return;
  with_share(own.keys, [&]<int Share>() {
    Line<Share> gradient(own.keys);
    for (Index row = span.begin + span.length - 1; row >= span.begin; --row) {
      prefetch_head(job.work.k, row - kTokensAhead, own.key_head, own.keys);
      prefetch_head(job.work.q, row - kTokensAhead, own.key_head, own.keys);
      prefetch_head(job.op.dout, row - kTokensAhead, own.head, own.values);
      const auto key = Line<Share>::read(own.k(row));
      gradient.add(own.by_value(job.op.dout, row)[place.number], Line<Share>::read(own.q(row)));
      const float derror = own.strength(row) * gradient.dot(key);
      gradient.add(-derror, key);
      gradient.scale(own.kept(row));
      if (!place.writes) continue;
      own.by_value(job.derrors, row).set(place.number, derror);
      own.by_value(job.op.dv, row).set(place.number, derror);
    }
  });
}

// blockIdx.x is a run of tokens from one snapshot to the next.
GRAFT_KERNEL_WITH(delta_rows, kDeltaThreads, 4) {
  const Head own{job, blockIdx.y};
  const SpanTile tile = span_tile(own.op.spans, blockIdx.x, DeltaRule::kSnapshotTokens);
  const Index first = tile.span.begin + tile.first;
  const Index count = least(DeltaRule::kSnapshotTokens, tile.span.length - tile.first);
  const LinePlace place(own.keys);
  if (count <= 0 || place.warp_is_idle) return;
  with_share(own.values, [&]<int Share>() {
    Line<Share> memory =
        tile.first == 0
            ? Line<Share>(own.values)
            : Line<Share>::read(row_of(own.op.snapshot_before(first, own.head), place.number));
    for (Index row = first; row < first + count; ++row) {
      memory.scale(own.kept(row));
      const float dq = memory.dot(own.line<Share>(job.op.dout, row, kTokensAhead));
      const float dk = -memory.dot(own.line<Share>(job.derrors, row, kTokensAhead));
      memory.add(own.k(row)[place.number] * own.strength(row),
                 own.line<Share>(job.work.errors, row, kTokensAhead));
      if (!place.writes) continue;
      own.by_key(job.dq, row).set(place.number, dq);
      own.by_key(job.dk_read, row).set(place.number, dk);
    }
  });
}

// blockIdx.x is the span.
GRAFT_KERNEL_WITH(delta_rows_backward, kDeltaThreads, 4) {
  const Head own{job, blockIdx.y};
  const Span& span = own.op.spans[blockIdx.x];
  const LinePlace place(own.keys);
  if (place.warp_is_idle) return;
  with_share(own.values, [&]<int Share>() {
    Line<Share> gradient(own.values);
    for (Index t = span.length - 1; t >= 0; --t) {
      const Index row = span.begin + t;
      const float dk =
          own.strength(row) * gradient.dot(own.line<Share>(job.work.errors, row, -kTokensAhead));
      if (place.writes) own.by_key(job.dk_written, row).set(place.number, dk);
      gradient.add(own.q(row)[place.number], own.line<Share>(job.op.dout, row, -kTokensAhead));
      gradient.add(-own.k(row)[place.number], own.line<Share>(job.derrors, row, -kTokensAhead));
      gradient.scale(own.kept(row));
      if (t == 0 || t % DeltaRule::kSnapshotTokens != 0) continue;
      const float anchor = gradient.dot(
          Line<Share>::read(row_of(own.op.snapshot_before(row, own.head), place.number)));
      if (place.writes) own.by_key(job.anchors, anchor_row(row)).set(place.number, anchor);
    }
  });
}

// A team for each token and head. It adds what a token reads of its own correction, and leaves the
// keys' whole gradient in dk_read.
GRAFT_KERNEL(delta_tokens) {
  const Index heads = job.op.forward.heads();
  const Index row = team_item() / heads;
  if (row >= job.steps.rows) return;
  const Head own{job, team_item() % heads};
  const Row errors = own.by_value(job.work.errors, row);
  const float dstrength =
      team_dot(own.by_value(job.derrors, row), errors) * (1 - own.strength(row));
  const float echo = own.strength(row) * team_dot(own.by_value(job.op.dout, row), errors);
  const Row dq = own.by_key(job.dq, row);
  const Row dk = own.by_key(job.dk_read, row);
  float step = 0;
  for_team_columns(own.keys, 1, [&](Index i) {
    const float q = own.q(row)[i];
    const float k = own.k(row)[i];
    const float written = own.by_key(job.dk_written, row)[i];
    step += fmaf(q, dq[i], k * (dk[i] - written));
    dq.set(i, fmaf(k, echo, dq[i]));
    dk.set(i, fmaf(q, echo, dk[i] + written));
  });
  step = team_sum(step);
  if (thread() != 0) return;
  store(job.steps, row, own.head, step);
  store(job.op.dstrength, row, own.head, dstrength);
}

// A thread for each head, and run of tokens from one snapshot to the next.
GRAFT_KERNEL(delta_decays) {
  const DeltaRule& op = job.op.forward;
  const Index runs = first_tile(op.q.rows, std::ssize(op.spans), DeltaRule::kSnapshotTokens);
  const Place place = own_place(runs, op.heads());
  if (!place.inside) return;
  const Head own{job, place.col};
  const SpanTile tile = span_tile(op.spans, place.row, DeltaRule::kSnapshotTokens);
  const Index begin = tile.span.begin;
  const Index end = least(tile.first + DeltaRule::kSnapshotTokens, tile.span.length);
  double dlog = 0;
  for (Index i = 0; i < own.keys && end < tile.span.length; ++i) {
    dlog += own.by_key(job.anchors, anchor_row(begin + end))[i];
  }
  const float rate = expf(load(op.decay_log, 0, own.head));
  for (Index row = begin + end - 1; row >= begin + tile.first; --row) {
    // A token that keeps less has a gradient below the sum's roundings, which its decay would
    // swell.
    constexpr float kLeastLog = -20;
    const float log = log_kept(op, row, own.head);
    dlog = row == begin || log < kLeastLog ? 0 : dlog + load(job.steps, row, own.head);
    const float ddecay = -static_cast<float>(dlog) * rate * sigmoid(decay_input(op, row, own.head));
    store(job.op.ddecay, row, own.head, ddecay);
    store(job.dbias, row, own.head, ddecay);
    store(job.steps, row, own.head, static_cast<float>(dlog) * log);
  }
}

// A team for each token and key head. It sums over the value heads, and goes back through the
// division by the length.
GRAFT_KERNEL(delta_keys) {
  const DeltaRule& op = job.op.forward;
  const Index row = team_item() / op.key_heads();
  const Index key_head = team_item() % op.key_heads();
  if (row >= op.q.rows) return;
  const Index each = op.heads() / op.key_heads();
  const auto finish = [&](const Matrix& input, const Matrix& parts, float scale, const Matrix& to) {
    const Row x = group_of(input, row, key_head, op.key_size);
    const float inverse = inverse_length(x);
    const auto dunit = [&](Index col) {
      float sum = 0;
      for (Index i = 0; i < each; ++i) {
        const Index head = op.tiled_heads ? i * op.key_heads() + key_head : key_head * each + i;
        sum += group_of(parts, row, head, op.key_size)[col];
      }
      return scale * sum;
    };
    float along = 0;
    for_team_columns(x.count, 1,
                     [&](Index col) { along = fmaf(dunit(col), x[col] * inverse, along); });
    along = team_sum(along);
    for_team_columns(x.count, 1, [&](Index col) {
      group_of(to, row, key_head, x.count)
          .set(col, inverse * fmaf(-along, x[col] * inverse, dunit(col)));
    });
  };
  finish(op.q, job.dq, query_scale(op), job.op.dq);
  finish(op.k, job.dk_read, 1, job.op.dk);
}

}  // namespace graft::cuda
