#include "ops/ops.h"

namespace graft {

Matrix rope_table(Pass& pass, std::span<const float> frequencies) {
  const Matrix table =
      pass.scratch.take(DType::F32, pass.batch.size(), 2 * std::ssize(frequencies));
  pass.run(RopeTable{pass.batch.positions, frequencies, table});
  return table;
}

void rope(Pass& pass, const Value& x, const Matrix& table, Index head_size) {
  pass.run(Rope{x.data, table, head_size});
  if (x.gradient == nullptr) return;
  pass.tape.record([x, table, head_size](Pass& back) {
    back.run(Rope{x.gradient->matrix, table, head_size, true});
  });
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
               .out = pass.take(pass.compute, q.data.rows, q.data.cols)};
  if (settings.cache != nullptr) {
    op.k = settings.cache->keys;
    op.v = settings.cache->values;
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
