#include "ops/hyper_connections.h"

#include "backend/streams.h"

namespace graft {

void repeat_stream(Pass& pass, const Residual& streams, Index width) {
  for (Index col = width; col < streams.data.cols; col += width) {
    pass.run(
        Copy{.from = streams.data.col_range(0, width), .to = streams.data.col_range(col, width)});
  }
  if (!pass.recording || !streams.needs_gradient) return;
  pass.tape.record([all = streams.gradient, width](Pass& back) {
    for (Index col = width; col < all.cols; col += width) {
      back.run(Copy{
          .from = all.col_range(col, width), .to = all.col_range(0, width), .accumulate = true});
    }
  });
}

Value mix_streams(Pass& pass, const Value& x, const Value& gates, Index count) {
  const Value y = pass.value(pass.take(pass.compute, x.data.rows, x.data.cols / count),
                             x.gradient != nullptr || gates.gradient != nullptr);
  pass.run(MixStreams{x.data, gates.data, y.data});
  if (y.gradient == nullptr) return y;
  pass.tape.record([x, gates, y](Pass& back) {
    back.run(MixStreamsBackward{x.data, gates.data, y.gradient->matrix, back.gradient_or_spare(x),
                                back.gradient_or_spare(gates)});
  });
  return y;
}

void write_streams(Pass& pass, const Residual& sum, const Value& logits, Residual& streams) {
  pass.run(WriteStreams{sum.data, logits.data, streams.data});
  if (!pass.recording || (!sum.needs_gradient && logits.gradient == nullptr)) return;
  streams.needs_gradient = true;
  pass.tape.record([sum, logits, dstreams = streams.gradient](Pass& back) {
    back.run(WriteStreamsBackward{sum.data, logits.data, dstreams, sum.gradient,
                                  back.gradient_or_spare(logits)});
  });
}

Value gate_values(Pass& pass, const Value& queries, const Value& keys, const Value& values) {
  const Value y = pass.value(pass.scratch.take(pass.compute, keys.data.rows, keys.data.cols),
                             queries.gradient || keys.gradient || values.gradient);
  pass.run(GateValues{queries.data, keys.data, values.data, y.data});
  if (y.gradient == nullptr) return y;
  pass.tape.record([queries, keys, values, y](Pass& back) {
    back.run(GateValuesBackward{queries.data, keys.data, values.data, y.gradient->matrix,
                                back.gradient_or_spare(queries), back.gradient_or_spare(keys),
                                back.gradient_or_spare(values)});
  });
  return y;
}

void scale(Pass& pass, const Value& x, float factor) {
  pass.run(Copy{.from = x.data, .to = x.data, .scale = factor});
  if (x.gradient == nullptr) return;
  pass.tape.record([x, factor](Pass& back) {
    back.run(Copy{.from = x.gradient->matrix, .to = x.gradient->matrix, .scale = factor});
  });
}

void add_to_stream(Pass& pass, const Value& x, Residual& stream) {
  pass.run(Copy{.from = x.data, .to = stream.data, .accumulate = true});
  if (x.gradient == nullptr) return;
  stream.needs_gradient = true;
  pass.tape.record([x, sums = stream.gradient](Pass& back) {
    back.run(Copy{.from = sums, .to = back.gradient_for(x)});
  });
}

}  // namespace graft
