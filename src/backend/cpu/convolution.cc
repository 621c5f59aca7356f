#include <array>

#include "backend/cpu/recurrence.h"

namespace graft::cpu {
namespace {

// The sums of this many channels stay in the first cache.
constexpr Index kChannels = 1024;
constexpr Index kChannelsPerTask = 256;

const Span& span_of(const Convolution& op, Index row) {
  return *(std::ranges::upper_bound(op.spans, row, {}, &Span::begin) - 1);
}

// A copy of the weight as [taps, channels].
Matrix by_tap(const Matrix& weight, std::byte* memory) {
  const Matrix taps = Matrix::dense(memory, DType::F32, weight.cols, weight.rows);
  for (Index tap = 0; tap < taps.rows; ++tap) {
    const float* from = weight.floats() + tap;
    float* to = taps.floats(tap);
    for (Index i = 0; i < taps.cols; ++i) to[i] = from[i * weight.row_stride];
  }
  return taps;
}

// The input of the span's token `t`, which may lie before it. Absent if that counts as zero.
Row input(const Convolution& op, const Span& span, Index t, Index col) {
  if (t >= 0) return row_of(op.x, span.begin + t, col);
  return span.past > 0 ? row_of(op.past_of(span), op.history() + t, col) : Row{};
}

// For each run of channels, calls `finish(sums, col)` with the sum over the taps of their weights
// times `source(tap, col)`.
template <class Source, class Finish>
void sum_taps(const DeltaKernels& kernels, const Matrix& taps, const Source& source,
              const Finish& finish) {
  alignas(64) std::array<float, kChannels> values;
  std::array<Tap, Convolution::kMaxTaps> present;
  for (Index col = 0; col < taps.cols; col += kChannels) {
    const Index count = std::min(kChannels, taps.cols - col);
    const Matrix sums = Matrix::dense(values.data(), DType::F32, 1, count);
    std::size_t used = 0;
    for (Index tap = 0; tap < taps.rows; ++tap) {
      const Row from = source(tap, col);
      if (from) present.at(used++) = {from, taps.floats(tap) + col};
    }
    kernels.sum_taps(std::span(present).first(used), values.data(), count);
    finish(sums, col);
  }
}

template <class Finish>
void convolve_row(const DeltaKernels& kernels, const Convolution& op, const Matrix& taps, Index row,
                  const Finish& finish) {
  const Span& span = span_of(op, row);
  const auto source = [&](Index tap, Index col) {
    return input(op, span, row - span.begin - op.lag(tap), col);
  };
  sum_taps(kernels, taps, source, finish);
}

void remember_inputs(const RowKernels& rows, const Convolution& op, const Span& span) {
  const Matrix past = op.past_of(span);
  for (Index i = 0; i < past.rows; ++i) {
    if (const Row from = input(op, span, span.length - past.rows + i, 0)) {
      rows.blend(from, 1, row_of(past, i), 0, past.cols);
    } else {
      std::fill_n(past.floats(i), past.cols, 0.0F);
    }
  }
}

void add_weight_gradient(const RowKernels& rows, const ConvolutionBackward& op, const Matrix& dsums,
                         const Matrix& dtaps, Index col, Index count) {
  const Convolution& forward = op.forward;
  for (Index tap = 0; tap < dtaps.rows; ++tap) std::fill_n(dtaps.floats(tap) + col, count, 0.0F);
  for (const Span& span : forward.spans) {
    for (Index t = 0; t < span.length; ++t) {
      for (Index tap = 0; tap < dtaps.rows; ++tap) {
        const Row x = input(forward, span, t - forward.lag(tap), col);
        if (!x) continue;
        rows.add_products(x, row_of(dsums, span.begin + t, col), row_of(dtaps, tap, col), count);
      }
    }
  }
  for (Index i = col; i < col + count; ++i) {
    for (Index tap = 0; tap < dtaps.rows; ++tap) op.dweight.floats(i)[tap] += dtaps.floats(tap)[i];
  }
}

}  // namespace

void RecurrenceRunner::run(const Convolution& op) {
  const RowKernels& rows = workers_.kernels.row;
  const Matrix taps =
      by_tap(op.weight, workers_.shared.reserve(storage_bytes(DType::F32, op.weight.size())));
  workers_.for_rows(op.x.rows, op.x.cols, [&](Index row) {
    convolve_row(delta_, op, taps, row, [&](const Matrix& sums, Index col) {
      rows.activation({.function = op.function, .x = sums, .y = op.y.block(row, 1, col, sums.cols)},
                      0);
    });
  });
  if (!op.past_inputs) return;
  workers_.for_rows(std::ssize(op.spans), op.past_inputs.cols,
                    [&](Index span) { remember_inputs(rows, op, op.spans[span]); });
}

void RecurrenceRunner::run(const ConvolutionBackward& op) {
  const RowKernels& rows = workers_.kernels.row;
  const Convolution& forward = op.forward;
  const Index tokens = op.dy.rows;
  const Index channels = op.dy.cols;
  const Index lines = tokens + forward.taps();
  const Matrix memory =
      Matrix::dense(workers_.shared.reserve(storage_bytes(DType::F32, lines * channels)),
                    DType::F32, lines, channels);
  const Matrix dsums = memory.row_range(0, tokens);
  const Matrix taps = by_tap(forward.weight, memory.at(tokens));

  workers_.for_rows(tokens, channels, [&](Index row) {
    convolve_row(delta_, forward, taps, row, [&](const Matrix& sums, Index col) {
      rows.activation_backward({.function = forward.function,
                                .x = sums,
                                .dy = op.dy.block(row, 1, col, sums.cols),
                                .dx = dsums.block(row, 1, col, sums.cols)},
                               0);
    });
  });
  workers_.for_rows(op.dx.rows, channels, [&](Index row) {
    const Span& span = span_of(forward, row);
    const auto reader = [&](Index tap, Index col) {
      const Index later = row + forward.lag(tap);
      return later < span.begin + span.length ? row_of(dsums, later, col) : Row{};
    };
    sum_taps(delta_, taps, reader, [&](const Matrix& sums, Index col) {
      rows.blend(row_of(sums, 0), 1, row_of(op.dx, row, col), 0, sums.cols);
    });
  });
  // The taps have served, and their memory takes their gradient.
  workers_.for_ranges(op.dweight.rows, kChannelsPerTask, [&](Index col, Index count) {
    add_weight_gradient(rows, op, dsums, taps, col, count);
  });
}

}  // namespace graft::cpu
