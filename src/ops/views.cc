#include "ops/ops.h"

namespace graft {

Value select_outputs(Pass& pass, const Residual& residual) {
  const Indices rows = pass.batch.output_rows;
  const Value y = pass.value(pass.scratch.take(DType::F32, std::ssize(rows), residual.data.cols),
                             residual.needs_gradient);
  pass.run(Copy{.from = residual.data, .to = y.data, .from_rows = rows});
  if (y.gradient == nullptr) return y;
  pass.tape.record([y, rows, dresidual = residual.gradient](Pass& back) {
    back.run(Copy{.from = y.gradient->matrix, .to = dresidual, .to_rows = rows});
  });
  return y;
}

Value columns(Pass& pass, const Value& x, Index first, Index count) {
  const Value view = pass.value(x.data.col_range(first, count), x.gradient != nullptr);
  if (view.gradient != nullptr) {
    view.gradient->whole = x.gradient;
    view.gradient->first_col = first;
  }
  return view;
}

Value rows_of(Pass& pass, const Value& x, Range rows) {
  const Value view = pass.value(x.data.row_range(rows.first, rows.count), x.gradient != nullptr);
  if (view.gradient != nullptr) {
    view.gradient->whole = x.gradient;
    view.gradient->first_row = rows.first;
  }
  return view;
}

Value second_view(Pass& pass, const Value& x) {
  const Value view = pass.value(x.data, x.gradient != nullptr);
  if (view.gradient == nullptr) return view;
  pass.tape.record([x, view](Pass& back) {
    back.run(Copy{.from = view.gradient->matrix, .to = x.gradient->matrix, .accumulate = true});
  });
  return view;
}

Value add(Pass& pass, const Value& left, const Value& right) {
  const Matrix sum = pass.take(pass.compute, left.data.rows, left.data.cols);
  pass.run(Copy{.from = left.data, .to = sum});
  pass.run(Copy{.from = right.data, .to = sum, .accumulate = true});
  const Value y = pass.value(sum, left.gradient != nullptr || right.gradient != nullptr);
  if (y.gradient == nullptr) return y;
  pass.tape.record([left, right, y](Pass& back) {
    for (const Value& term : {left, right}) {
      if (const Matrix to = back.gradient_for(term))
        back.run(Copy{.from = y.gradient->matrix, .to = to});
    }
  });
  return y;
}

}  // namespace graft
