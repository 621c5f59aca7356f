#include "ops/ops.h"

namespace graft {
namespace {

// `data` holds some of the residual stream's columns, from `first` on.
Value read_stream(Pass& pass, const Residual& residual, Index first, const Matrix& data) {
  const Value x = pass.value(data, residual.needs_gradient);
  if (x.gradient == nullptr) return x;
  pass.tape.record([x, sums = residual.gradient.col_range(first, data.cols)](Pass& back) {
    back.run(Copy{.from = x.gradient->matrix, .to = sums, .accumulate = true});
  });
  return x;
}

Matrix saved_copy(Pass& pass, const Matrix& from) {
  const Matrix copy = pass.take(pass.compute, from.rows, from.cols);
  pass.run(Copy{.from = from, .to = copy});
  return copy;
}

}  // namespace

Residual make_residual(Pass& pass, DType type, Index width) {
  Residual residual{pass.scratch.take(type, pass.batch.size(), width)};
  if (!pass.recording) return residual;
  residual.gradient = pass.scratch.take(DType::F32, pass.batch.size(), width);
  pass.run(Fill{residual.gradient, 0});
  return residual;
}

void write_residual(Pass& pass, const Value& x, Residual& residual) {
  pass.run(Copy{.from = x.data, .to = residual.data});
  residual.needs_gradient = x.gradient != nullptr;
  if (x.gradient == nullptr) return;
  pass.tape.record([x, sums = residual.gradient](Pass& back) {
    back.run(Copy{.from = sums, .to = back.gradient_for(x)});
  });
}

Value view_residual(Pass& pass, const Residual& residual, Index first, Index count) {
  const Matrix data = residual.data.col_range(first, count);
  return read_stream(pass, residual, first,
                     data.type == pass.compute ? data : saved_copy(pass, data));
}

Value copy_residual(Pass& pass, const Residual& residual) {
  return read_stream(pass, residual, 0, saved_copy(pass, residual.data));
}

void scale_residual(Pass& pass, const Residual& residual, float factor,
                    const Matrix& stored_factor) {
  Matrix for_each_row = stored_factor;
  for_each_row.rows = residual.data.rows;
  for_each_row.row_stride = 0;
  const auto scale = [factor, for_each_row](Pass& now, const Matrix& values) {
    now.run(Copy{.from = values, .to = values, .scale = factor, .row_scales = for_each_row});
  };
  scale(pass, residual.data);
  if (!pass.recording || !residual.needs_gradient) return;
  pass.tape.record([scale, gradient = residual.gradient](Pass& back) { scale(back, gradient); });
}

}  // namespace graft
