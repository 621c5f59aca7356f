#include "backend/cuda/kernels/delta_line.h"

namespace graft::cuda {

// A team for each token and key head.
GRAFT_KERNEL(delta_prepare) {
  const DeltaRule& op = job.op;
  const Index row = team_item() / op.key_heads();
  const Index key_head = team_item() % op.key_heads();
  if (row >= op.q.rows) return;
  const auto normalize = [&](const Matrix& from, const Matrix& to, float scale) {
    const Row x = group_of(from, row, key_head, op.key_size);
    const float factor = scale * inverse_length(x);
    for_team_columns(x.count, 1,
                     [&](Index i) { group_of(to, row, key_head, x.count).set(i, factor * x[i]); });
  };
  normalize(op.q, job.q, query_scale(op));
  normalize(op.k, job.k, 1);
  const Index each = op.heads() / op.key_heads();
  for_team_columns(each, 1, [&](Index i) {
    const Index head = key_head * each + i;
    store(job.kept, row, head, expf(log_kept(op, row, head)));
    store(job.strength, row, head, sigmoid(load(op.strength, row, head)));
  });
}

// blockIdx.x is the span.
GRAFT_KERNEL_WITH(delta_columns, kDeltaThreads, 4) {
  const DeltaRule& op = job.op;
  const Span& span = op.spans[blockIdx.x];
  const Index head = blockIdx.y;
  const Index size = op.key_size;
  const Index values = op.value_size();
  const Index key_head = op.key_head(head);
  const LinePlace place(values);
  if (place.warp_is_idle) return;
  const Index col = head * values + place.number;
  const auto column_in = [&](const Matrix& memory) { return floats(memory, 0, place.number); };
  with_share(size, [&]<int Share>() {
    using Column = Line<Share>;
    Column memory = span.past > 0 && place.is_real
                        ? Column::read(column_in(op.memory_of(span, head)), size, values)
                        : Column(size);
    for (Index t = 0; t < span.length; ++t) {
      const Index row = span.begin + t;
      if (op.snapshots && !job.errors && place.is_real && t > 0 &&
          t % DeltaRule::kSnapshotTokens == 0) {
        memory.write(column_in(op.snapshot_before(row, head)), values);
      }
      prefetch_head(job.k, row + kTokensAhead, key_head, size);
      prefetch_head(job.q, row + kTokensAhead, key_head, size);
      prefetch_head(op.v, row + kTokensAhead, head, values);
      const Column key = Column::read(floats(job.k, row, key_head * size), size);
      memory.scale(*floats(job.kept, row, head));
      const float error = load(op.v, row, col) - memory.dot(key);
      memory.add(*floats(job.strength, row, head) * error, key);
      if (job.errors) {
        if (place.writes) *floats(job.errors, row, col) = error;
        continue;
      }
      const float out = memory.dot(Column::read(floats(job.q, row, key_head * size), size));
      if (place.writes) store(op.out, row, col, out);
    }
    if (op.memory && place.is_real) memory.write(column_in(op.memory_of(span, head)), values);
  });
}

}  // namespace graft::cuda
