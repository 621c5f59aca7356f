#include "ops/ops.h"

namespace graft {
namespace {

// `data` holds some of the stream's columns, from `first` on.
Value read_stream(Pass& pass, const Stream& stream, Index first, const Matrix& data) {
  const Value x = pass.value(data, stream.needs_gradient);
  if (x.gradient == nullptr) return x;
  pass.tape.record([x, sums = stream.gradient.col_range(first, data.cols)](Pass& back) {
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

Stream make_stream(Pass& pass, DType type, Index width) {
  Stream stream{pass.scratch.take(type, pass.batch.size(), width)};
  if (!pass.recording) return stream;
  stream.gradient = pass.scratch.take(DType::F32, pass.batch.size(), width);
  pass.run(Fill{stream.gradient, 0});
  return stream;
}

void write_stream(Pass& pass, const Value& x, Stream& stream) {
  pass.run(Copy{.from = x.data, .to = stream.data});
  stream.needs_gradient = x.gradient != nullptr;
  if (x.gradient == nullptr) return;
  pass.tape.record([x, sums = stream.gradient](Pass& back) {
    back.run(Copy{.from = sums, .to = back.gradient_for(x)});
  });
}

Value view_stream(Pass& pass, const Stream& stream, Index first, Index count) {
  const Matrix data = stream.data.col_range(first, count);
  return read_stream(pass, stream, first,
                     data.type == pass.compute ? data : saved_copy(pass, data));
}

Value copy_stream(Pass& pass, const Stream& stream) {
  return read_stream(pass, stream, 0, saved_copy(pass, stream.data));
}

void scale_stream(Pass& pass, const Stream& stream, float factor, const Matrix& stored_factor) {
  Matrix for_each_row = stored_factor;
  for_each_row.rows = stream.data.rows;
  for_each_row.row_stride = 0;
  const auto scale = [factor, for_each_row](Pass& now, const Matrix& values) {
    now.run(Copy{.from = values, .to = values, .scale = factor, .row_scales = for_each_row});
  };
  scale(pass, stream.data);
  if (!pass.recording || !stream.needs_gradient) return;
  pass.tape.record([scale, gradient = stream.gradient](Pass& back) { scale(back, gradient); });
}

}  // namespace graft
