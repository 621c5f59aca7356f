#include "ops/attention.h"

#include <cmath>

#include "ops/branches.h"

namespace graft {
namespace {

// Neighbouring rows with the same factor make one operation.
void scale_rows(Pass& pass, const Matrix& x, float scale, Index period) {
  const auto periods = [&](Index row) { return (pass.batch.positions[row] + Index{1}) / period; };
  for (Index first = 0, end = 0; first < x.rows; first = end) {
    while (end < x.rows && periods(end) == periods(first)) ++end;
    if (periods(first) == 0) continue;
    const Matrix rows = x.row_range(first, end - first);
    const float factor = 1 + scale * std::log1p(static_cast<float>(periods(first)));
    pass.run(Copy{.from = rows, .to = rows, .scale = factor});
  }
}

Attention for_some(Pass& pass, Attention op, const Branches& branches) {
  op.q = branches.own(op.q);
  op.k = branches.gather(pass, op.k);
  op.v = branches.gather(pass, op.v);
  op.spans = branches.spans;
  op.out = branches.own(op.out);
  op.lse = branches.own(op.lse);
  op.remainder = branches.own(op.remainder);
  return op;
}

void run_in_batch(Pass& pass, const Attention& op) {
  if (!pass.batch.has_branches()) return pass.run(op);
  // A rehearsal's sequence can be longer than any real one.
  ensure(op.selection.bits == nullptr || !pass.computes(),
         "no shared prefixes in sparse attention");
  for_branches(pass, [&](const Branches& branches) { pass.run(for_some(pass, op, branches)); });
}

void run_in_batch(Pass& pass, const AttentionBackward& op) {
  if (!pass.batch.has_branches()) return pass.run(op);
  const ArenaScope temporaries(pass.scratch);
  const GatheredGradient dk(pass, op.dk);
  const GatheredGradient dv(pass, op.dv);
  for_branches(pass, [&](const Branches& branches) {
    const AttentionBackward some{
        for_some(pass, op.forward, branches), branches.own(op.dout),           branches.own(op.dq),
        branches.take(pass, op.dk.cols),      branches.take(pass, op.dv.cols), op.dsinks};
    pass.run(some);
    dk.add(pass, branches, some.dk);
    dv.add(pass, branches, some.dv);
  });
  dk.finish(pass);
  dv.finish(pass);
}

}  // namespace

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
    return Rope{values,
                settings.table,
                settings.head_size,
                inverse,
                settings.interleaved,
                settings.magnitude,
                settings.first_col};
  };
  pass.run(turn(x.data, false));
  if (x.gradient == nullptr) return;
  pass.tape.record([x, turn](Pass& back) { back.run(turn(x.gradient->matrix, true)); });
}

void scale_by_position(Pass& pass, const Value& x, float scale, Index period) {
  scale_rows(pass, x.data, scale, period);
  if (x.gradient == nullptr) return;
  pass.tape.record(
      [x, scale, period](Pass& back) { scale_rows(back, x.gradient->matrix, scale, period); });
}

Matrix by_head(const Matrix& x, Index heads) {
  ensure(x.row_major() && x.row_stride == x.cols && x.cols % heads == 0,
         "whole heads with nothing between their rows");
  return Matrix::dense(x.data, x.type, x.rows * heads, x.cols / heads);
}

std::array<Value, 2> split_heads(Pass& pass, const Value& x, Index heads, Index first_size) {
  const auto part = [&](Index first, Index size) {
    const Value y =
        pass.value(pass.take(pass.compute, x.data.rows, heads * size), x.gradient != nullptr);
    pass.run(Copy{by_head(x.data, heads).col_range(first, size), by_head(y.data, heads)});
    if (y.gradient == nullptr) return y;
    pass.tape.record([x, y, heads, first, size](Pass& back) {
      back.run(Copy{by_head(y.gradient->matrix, heads),
                    by_head(back.gradient_for(x), heads).col_range(first, size)});
    });
    return y;
  };
  return {part(0, first_size), part(first_size, x.data.cols / heads - first_size)};
}

Value extend_heads(Pass& pass, const Value& own, Index heads, const Value& shared) {
  const Index own_size = own.data.cols / heads;
  const Index size = own_size + shared.data.cols;
  const Value y = pass.value(pass.take(pass.compute, own.data.rows, heads * size),
                             own.gradient != nullptr || shared.gradient != nullptr);
  pass.run(Copy{by_head(own.data, heads), by_head(y.data, heads).col_range(0, own_size)});
  for (Index col = own_size; col < y.data.cols; col += size) {
    pass.run(Copy{shared.data, y.data.col_range(col, shared.data.cols)});
  }
  if (y.gradient == nullptr) return y;
  pass.tape.record([own, shared, y, heads, own_size, size](Pass& back) {
    const Matrix dy = y.gradient->matrix;
    if (const Matrix down = back.gradient_for(own)) {
      back.run(Copy{by_head(dy, heads).col_range(0, own_size), by_head(down, heads)});
    }
    const Matrix dshared = back.gradient_for(shared);
    if (!dshared) return;
    const ArenaScope temporaries(back.scratch);
    const Matrix sums = back.scratch.take(DType::F32, dshared.rows, dshared.cols);
    for (Index col = own_size; col < dy.cols; col += size) {
      back.run(
          Copy{.from = dy.col_range(col, sums.cols), .to = sums, .accumulate = col > own_size});
    }
    back.run(Copy{sums, dshared});
  });
  return y;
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
               .soft_cap = settings.soft_cap,
               .chunk = settings.chunk,
               .sinks = settings.sinks.value,
               .selection = settings.selection};
  if (settings.cache != nullptr) {
    op.k = settings.cache->keys;
    op.v = settings.cache->values;
  }
  if (settings.cache != nullptr && k.data) {
    pass.run(Copy{.from = k.data, .to = op.k, .to_rows = pass.batch.cache_rows});
    pass.run(Copy{.from = v.data, .to = op.v, .to_rows = pass.batch.cache_rows});
  }
  op.out = pass.take(pass.compute, q.data.rows, op.heads() * op.value_size());
  const Value out =
      pass.value(op.out, q.gradient || k.gradient || v.gradient || settings.sinks.trains());
  if (out.gradient != nullptr) {
    op.lse = pass.saved.take(DType::F32, q.data.rows, op.heads());
    if (pass.compute != DType::F32) {
      op.remainder = pass.saved.take(pass.compute, op.out.rows, op.out.cols);
    }
    pass.tape.record([op, q, k, v, out, dsinks = settings.sinks.gradient](Pass& back) {
      run_in_batch(back,
                   AttentionBackward{op, out.gradient->matrix, back.gradient_or_spare(q),
                                     back.gradient_or_spare(k), back.gradient_or_spare(v), dsinks});
    });
  }
  run_in_batch(pass, op);
  return out;
}

}  // namespace graft
