#include "ops/ops.h"

namespace graft {

Value select_outputs(Pass& pass, const Stream& stream) {
  const Indices rows = pass.batch.output_rows;
  const Value y = pass.value(pass.scratch.take(DType::F32, std::ssize(rows), stream.data.cols),
                             stream.needs_gradient);
  pass.run(Copy{.from = stream.data, .to = y.data, .from_rows = rows});
  if (y.gradient == nullptr) return y;
  pass.tape.record([y, rows, dstream = stream.gradient](Pass& back) {
    back.run(Copy{.from = y.gradient->matrix, .to = dstream, .to_rows = rows});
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

Value second_view(Pass& pass, const Value& x) {
  const Value view = pass.value(x.data, x.gradient != nullptr);
  if (view.gradient == nullptr) return view;
  pass.tape.record([x, view](Pass& back) {
    back.run(Copy{.from = view.gradient->matrix, .to = x.gradient->matrix, .accumulate = true});
  });
  return view;
}

}  // namespace graft
