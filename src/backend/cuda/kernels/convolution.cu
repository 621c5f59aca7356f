// A thread for each token and channel, unless it says otherwise.

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

/// `offset` counts from the span's first token, and is negative for its past.
__device__ inline float input_at(const Convolution& op, const Span& span, Index offset,
                                 Index channel) {
  if (offset >= 0) return load(op.x, span.begin + offset, channel);
  return span.past > 0 ? load(op.past_of(span), op.history() + offset, channel) : 0;
}

__device__ inline Point convolved(const Convolution& op, const Place& place) {
  const Span& span = span_of(op.spans, place.row);
  float sum = 0;
  for (Index tap = 0; tap < op.taps(); ++tap) {
    sum = fmaf(load(op.weight, place.col, tap),
               input_at(op, span, place.row - span.begin - op.lag(tap), place.col), sum);
  }
  return evaluate(op.function, sum);
}

}  // namespace

GRAFT_KERNEL(convolve) {
  const Place place = own_place(job.x.rows, job.x.cols);
  if (place.inside) store(job.y, place.row, place.col, convolved(job, place).value);
}

// A thread for each span and channel. Each input moves to an earlier place, so the oldest go first.
GRAFT_KERNEL(keep_past_inputs) {
  const Place place = own_place(std::ssize(job.spans), job.x.cols);
  if (!place.inside) return;
  const Span& span = job.spans[place.row];
  for (Index i = 0; i < job.history(); ++i) {
    store(job.past_of(span), i, place.col,
          input_at(job, span, span.length + i - job.history(), place.col));
  }
}

GRAFT_KERNEL(convolution_slopes) {
  const Place place = own_place(job.dsums.rows, job.dsums.cols);
  if (!place.inside) return;
  const float slope = convolved(job.op.forward, place).slope;
  store(job.dsums, place.row, place.col, slope * load(job.op.dy, place.row, place.col));
}

GRAFT_KERNEL(convolution_input_gradient) {
  const Convolution& op = job.op.forward;
  const Place place = own_place(op.x.rows, op.x.cols);
  if (!place.inside) return;
  const Span& span = span_of(op.spans, place.row);
  float sum = 0;
  for (Index tap = 0; tap < op.taps(); ++tap) {
    const Index reader = place.row + op.lag(tap);
    if (reader >= span.begin + span.length) continue;
    sum = fmaf(load(op.weight, place.col, tap), load(job.dsums, reader, place.col), sum);
  }
  store(job.op.dx, place.row, place.col, sum);
}

// A thread for each run of rows, tap and channel.
GRAFT_KERNEL(convolution_weight_partials) {
  const Convolution& op = job.op.forward;
  const Place place = own_place(job.partials.rows * op.taps(), op.x.cols);
  if (!place.inside) return;
  const Index run = place.row / op.taps();
  const Index tap = place.row % op.taps();
  const Span* span = &span_of(op.spans, run * job.rows_each);
  float sum = 0;
  for (Index row = run * job.rows_each; row < least((run + 1) * job.rows_each, op.x.rows); ++row) {
    if (row == span->begin + span->length) ++span;
    sum = fmaf(load(job.dsums, row, place.col),
               input_at(op, *span, row - span->begin - op.lag(tap), place.col), sum);
  }
  store(job.partials, run, place.col * op.taps() + tap, sum);
}

}  // namespace graft::cuda
