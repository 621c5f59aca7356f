#include <cmath>

#include "backend/cpu/delta_head.h"
#include "backend/cpu/recurrence.h"

namespace graft::cpu {
namespace {

// Writes one row of dq or dk from `parts`, each value head's gradient at `scale` times the unit
// vector of `x`. The parts are used up.
void join_heads(const RowKernels& rows, const DeltaRule& op, const Matrix& parts, const Matrix& x,
                float scale, const Matrix& dx, Index row) {
  const Index size = op.key_size;
  const Index group = op.heads() / op.num_k_heads();
  const auto part = [&](Index key_head, Index member) {
    const Index head =
        op.tiled_heads ? member * op.num_k_heads() + key_head : key_head * group + member;
    return row_of(parts, head * x.rows + row);
  };
  for (Index key_head = 0; key_head < op.num_k_heads(); ++key_head) {
    const Row total = part(key_head, 0);
    for (Index i = 1; i < group; ++i) rows.blend(part(key_head, i), 1, total, 1, size);
    const Row own = row_of(x, row, key_head * size);
    const float squares = rows.dot(own, own, size) + DeltaRule::kEpsilon;
    rows.blend(own, -rows.dot(own, total, size) / squares, total, 1, size);
    rows.blend(total, scale / std::sqrt(squares), row_of(dx, row, key_head * size), 0, size);
  }
}

}  // namespace

// Tasks go head by head, so that each thread's part has long and short spans alike.
void RecurrenceRunner::run(const DeltaRule& op) {
  const Index spans = std::ssize(op.spans);
  workers_.reserve_own(DeltaHead::bytes(op));
  workers_.pool.run(op.heads() * spans, [&](Index task, int worker) {
    DeltaHead(delta_, op, op.spans[task % spans], task / spans, workers_.own(worker)).forward();
  });
}

void RecurrenceRunner::run(const DeltaRuleBackward& op) {
  const DeltaRule& forward = op.forward;
  const Index spans = std::ssize(forward.spans);
  const Index tasks = forward.heads() * spans;
  const Index tokens = forward.q.rows;
  const Index size = forward.key_size;
  const Index part_rows = forward.heads() * tokens;
  const Index part_bytes = storage_bytes(DType::F32, part_rows * 2 * size);
  std::byte* memory =
      workers_.shared.reserve(part_bytes + tasks * Index{sizeof(DeltaHead::DecayGradients)});
  const Matrix parts = Matrix::dense(memory, DType::F32, part_rows, 2 * size);
  const Matrix dq = parts.col_range(0, size);
  const Matrix dk = parts.col_range(size, size);
  auto* decays = reinterpret_cast<DeltaHead::DecayGradients*>(memory + part_bytes);

  workers_.reserve_own(DeltaHead::bytes(forward));
  workers_.pool.run(tasks, [&](Index task, int worker) {
    const Index head = task / spans;
    decays[task] =
        DeltaHead(delta_, forward, forward.spans[task % spans], head, workers_.own(worker))
            .backward(op, dq.row_range(head * tokens, tokens), dk.row_range(head * tokens, tokens));
  });

  const float query_scale = 1 / std::sqrt(static_cast<float>(size));
  workers_.for_rows(tokens, forward.heads() * 2 * size, [&](Index row) {
    join_heads(delta_.row, forward, dq, forward.q, query_scale, op.dq, row);
    join_heads(delta_.row, forward, dk, forward.k, 1, op.dk, row);
  });
  for (Index head = 0; head < forward.heads(); ++head) {
    DeltaHead::DecayGradients sums;
    for (Index task = head * spans; task < (head + 1) * spans; ++task) {
      sums.log += decays[task].log;
      sums.bias += decays[task].bias;
    }
    if (op.ddecay_log) op.ddecay_log.floats()[head] += static_cast<float>(sums.log);
    if (op.ddecay_bias) op.ddecay_bias.floats()[head] += static_cast<float>(sums.bias);
  }
}

}  // namespace graft::cpu
