#include "ops/attention.h"

namespace graft {

Matrix rope_table(Pass& pass, FunctionRef<std::span<const float>(Index length)> frequencies) {
  const Batch& batch = pass.batch;
  const Matrix table = pass.scratch.take(DType::F32, batch.size(), 2 * std::ssize(frequencies(1)));
  // Neighbouring spans with the same frequencies make one operation.
  Index first = 0;
  for (std::size_t i = 0; i < batch.spans.size(); ++i) {
    const std::span<const float> own = frequencies(batch.sequence_lengths[i]);
    const bool last = i + 1 == batch.spans.size();
    if (!last && frequencies(batch.sequence_lengths[i + 1]).data() == own.data()) continue;
    const Index rows = batch.spans[i].begin + batch.spans[i].length - first;
    pass.run(RopeTable{Indices(batch.positions).subspan(first, rows), own,
                       table.row_range(first, rows)});
    first += rows;
  }
  return table;
}

void rope(Pass& pass, const Value& x, const RopeSettings& settings) {
  const auto turn = [settings](const Matrix& values, bool inverse) {
    return Rope{values,  settings.table,           settings.head_size,
                inverse, settings.neighbour_pairs, settings.magnitude};
  };
  pass.run(turn(x.data, false));
  if (x.gradient == nullptr) return;
  pass.tape.record([x, turn](Pass& back) { back.run(turn(x.gradient->matrix, true)); });
}

Value attend(Pass& pass, const Value& q, const Value& k, const Value& v,
             const AttentionSettings& settings) {
  Attention op{.q = q.data,
               .k = k.data,
               .v = v.data,
               .spans = pass.batch.spans,
               .head_size = settings.head_size,
               .scale = settings.scale,
               .window = settings.window,
               .out = pass.take(pass.compute, q.data.rows, q.data.cols),
               .soft_cap = settings.soft_cap};
  if (settings.cache != nullptr) {
    op.k = settings.cache->keys;
    op.v = settings.cache->values;
  }
  if (settings.cache != nullptr && k.data) {
    pass.run(Copy{.from = k.data, .to = op.k, .to_rows = pass.batch.cache_rows});
    pass.run(Copy{.from = v.data, .to = op.v, .to_rows = pass.batch.cache_rows});
  }
  const Value out = pass.value(op.out, q.gradient || k.gradient || v.gradient);
  if (out.gradient != nullptr) {
    op.log_sum = pass.saved.take(DType::F32, q.data.rows, op.heads());
    pass.tape.record([op, q, k, v, out](Pass& back) {
      back.run(AttentionBackward{op, out.gradient->matrix, back.gradient_or_spare(q),
                                 back.gradient_or_spare(k), back.gradient_or_spare(v)});
    });
  }
  pass.run(op);
  return out;
}

}  // namespace graft
