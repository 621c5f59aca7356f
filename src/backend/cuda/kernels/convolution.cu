// A thread for each patch, unless it says otherwise.

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

/// `offset` counts from the span's first token, and is negative for its past. Empty if it has none.
__device__ inline Row inputs_at(const Convolution& op, const Span& span, Index offset) {
  if (offset >= 0) return row_of(op.x, span.begin + offset);
  return span.past > 0 ? row_of(op.past_of(span), op.history() + offset) : Row{};
}

__device__ inline float input_at(const Convolution& op, const Span& span, Index offset,
                                 Index channel) {
  const Row inputs = inputs_at(op, span, offset);
  return inputs.count > 0 ? inputs[channel] : 0;
}

/// A `part` of the function at each sum.
__device__ inline Run evaluated(Nonlinearity function, const Run& sums, float Point::*part) {
  const auto with = [&](Nonlinearity known) {
    return make_run([&](int i) { return evaluate(known, sums[i]).*part; });
  };
  return function == Nonlinearity::Silu ? with(Nonlinearity::Silu) : with(function);
}

/// A run of channels for kConvolvedRows tokens of one span.
class Patch {
 public:
  using Runs = std::array<Run, kConvolvedRows>;

  __device__ explicit Patch(const Convolution& op)
      : op_(op),
        place_(own_place(first_tile(op.x.rows, std::ssize(op.spans), kConvolvedRows), op.x.cols,
                         kRun)),
        tile_(span_tile(op.spans, place_.row, kConvolvedRows)),
        count_(static_cast<int>(imin(kConvolvedRows, tile_.span.length - tile_.first))) {}

  __device__ bool is_empty() const { return count_ <= 0; }

  /// So that its rows come from memory together.
  __device__ void ask_for(const Matrix& m) const {
    for_rows([&](int i) { prefetch(m.at(row(i), place_.col)); });
  }

  __device__ Run read(const Matrix& m, int i) const { return row_of(m, row(i)).run(place_.col); }

  template <class Values>
  __device__ void write(const Matrix& m, const Values& values) const {
    for_rows([&](int i) { row_of(m, row(i)).set_run(place_.col, values(i)); });
  }

  __device__ Runs convolved() const {
    return weighted(op_.x, -1, [&](Index offset) { return inputs_at(op_, tile_.span, offset); });
  }

  __device__ Runs convolved_backward(const Matrix& dsums) const {
    return weighted(dsums, 1, [&](Index offset) {
      return offset < tile_.span.length ? row_of(dsums, tile_.span.begin + offset) : Row{};
    });
  }

 private:
  __device__ Index row(int i) const { return tile_.span.begin + tile_.first + i; }

  template <class Body>
  __device__ void for_rows(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kConvolvedRows; ++i) {
      if (i < count_) body(i);
    }
  }

  __device__ Run weights_of(Index tap) const {
    const float* first = floats(op_.weight, place_.col, tap);
    const auto count = static_cast<int>(op_.x.cols - place_.col);
    const auto stride = static_cast<int>(op_.weight.row_stride);
    if (stride == 1) return load_run(DType::F32, reinterpret_cast<const std::byte*>(first), count);
    return make_run([&](int i) { return i < count ? first[i * stride] : 0.0F; });
  }

  /// Sums each tap's weights times `values(token in the patch, lag)`.
  template <class Values>
  __device__ Runs over_taps(const Values& values) const {
    Runs sums{};
#pragma unroll 1
    for (int tap = 0; tap < static_cast<int>(op_.taps()); ++tap) {
      const Run weights = weights_of(tap);
#pragma unroll
      for (int i = 0; i < kConvolvedRows; ++i) {
        const Run run = values(i, static_cast<int>(op_.lag(tap)));
        for_run([&](int j) { sums[i][j] = fmaf(weights[j], run[j], sums[i][j]); });
      }
    }
    return sums;
  }

  /// Over the rows of `m` that lie `way` times each lag away. Near the span's ends they come from
  /// `row_at(offset in the span)`.
  template <class RowAt>
  __device__ Runs weighted(const Matrix& m, int way, const RowAt& row_at) const {
    const Index farthest = tile_.first + way * op_.history();
    const std::byte* first = m.data + float_bytes(m.type, m.position(row(0), place_.col));
    const Index stride = float_bytes(m.type, m.row_stride);
    const bool is_plain =
        farthest >= 0 && imax(farthest, tile_.first) + kConvolvedRows <= tile_.span.length &&
        place_.col + kRun <= m.cols && is_aligned(first) && stride % sizeof(uint4) == 0;
    // With no branch between them, a tap's loads are under way together.
    const auto plain = [&](DType type) {
      return over_taps([&](int i, int lag) {
        const void* run = __builtin_assume_aligned(first + (i + way * lag) * stride, sizeof(uint4));
        return load_run(type, static_cast<const std::byte*>(run), kRun);
      });
    };
    ask_for(m);
    if (is_plain) return m.type == DType::F32 ? plain(DType::F32) : plain(DType::BF16);
    return over_taps([&](int i, int lag) {
      const Row from = i < count_ ? row_at(tile_.first + i + way * lag) : Row{};
      return from.count > 0 ? from.run(place_.col) : Run{};
    });
  }

  const Convolution& op_;
  Place place_;
  SpanTile tile_;
  int count_;
};

}  // namespace

GRAFT_KERNEL(convolve) {
  const Patch patch(job);
  if (patch.is_empty()) return;
  const Patch::Runs sums = patch.convolved();
  patch.write(job.y, [&](int i) { return evaluated(job.function, sums[i], &Point::value); });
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
  const Convolution& op = job.op.forward;
  const Patch patch(op);
  if (patch.is_empty()) return;
  patch.ask_for(job.op.dy);
  const Patch::Runs sums = patch.convolved();
  patch.write(job.dsums, [&](int i) {
    const Run dy = patch.read(job.op.dy, i);
    const Run slopes = evaluated(op.function, sums[i], &Point::slope);
    return make_run([&](int j) { return slopes[j] * dy[j]; });
  });
}

GRAFT_KERNEL(convolution_input_gradient) {
  const Patch patch(job.op.forward);
  if (patch.is_empty()) return;
  const Patch::Runs sums = patch.convolved_backward(job.dsums);
  patch.write(job.op.dx, [&](int i) { return sums[i]; });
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
  for (Index row = run * job.rows_each; row < imin((run + 1) * job.rows_each, op.x.rows); ++row) {
    if (row == span->begin + span->length) ++span;
    sum = fmaf(load(job.dsums, row, place.col),
               input_at(op, *span, row - span->begin - op.lag(tap), place.col), sum);
  }
  store(job.partials, run, place.col * op.taps() + tap, sum);
}

}  // namespace graft::cuda
