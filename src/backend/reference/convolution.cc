#include <vector>

#include "backend/reference/loops.h"
#include "backend/reference/recurrence.h"

namespace graft::reference {
namespace {

// One channel of one span: its history, and then its own inputs.
std::vector<double> inputs_of(const Convolution& op, const Span& span, Index channel) {
  std::vector<double> inputs(op.history());
  for (Index i = 0; span.past > 0 && i < op.history(); ++i) {
    inputs[i] = get(op.past_of(span), i, channel);
  }
  for (Index t = 0; t < span.length; ++t) inputs.push_back(get(op.x, span.begin + t, channel));
  return inputs;
}

// [tokens, channels] in f32, before the function.
std::vector<float> tap_sums(const Convolution& op) {
  std::vector<float> sums(op.x.size());
  for (const Span& span : op.spans) {
    for (Index channel = 0; channel < op.x.cols; ++channel) {
      const std::vector<double> inputs = inputs_of(op, span, channel);
      for (Index t = 0; t < span.length; ++t) {
        double sum = 0;
        for (Index tap = 0; tap < op.taps(); ++tap) {
          sum += get(op.weight, channel, tap) * inputs[t + tap * op.dilation];
        }
        sums[(span.begin + t) * op.x.cols + channel] = static_cast<float>(sum);
      }
    }
  }
  return sums;
}

}  // namespace

void RecurrentLoops::run(const Convolution& op) {
  std::vector<float> values = tap_sums(op);
  const Matrix sums = Matrix::dense(values.data(), DType::F32, op.x.rows, op.x.cols);
  Loops(op.x.type).run(Activation{.function = op.function, .x = sums, .y = op.y});
  if (!op.past_inputs) return;
  for (const Span& span : op.spans) {
    for (Index channel = 0; channel < op.x.cols; ++channel) {
      const std::vector<double> inputs = inputs_of(op, span, channel);
      for (Index i = 0; i < op.history(); ++i) {
        set(op.past_of(span), i, channel, inputs[span.length + i]);
      }
    }
  }
}

void RecurrentLoops::run(const ConvolutionBackward& op) {
  const Convolution& forward = op.forward;
  std::vector<float> values = tap_sums(forward);
  const Matrix dsums = Matrix::dense(values.data(), DType::F32, op.dy.rows, op.dy.cols);
  Loops(op.dy.type)
      .run(ActivationBackward{.function = forward.function, .x = dsums, .dy = op.dy, .dx = dsums});
  for (Index channel = 0; channel < dsums.cols; ++channel) {
    std::vector<double> dweight(forward.taps());
    for (const Span& span : forward.spans) {
      const std::vector<double> inputs = inputs_of(forward, span, channel);
      std::vector<double> dinputs(inputs.size());
      for (Index t = 0; t < span.length; ++t) {
        const double dsum = get(dsums, span.begin + t, channel);
        for (Index tap = 0; tap < forward.taps(); ++tap) {
          dweight[tap] += dsum * inputs[t + tap * forward.dilation];
          dinputs[t + tap * forward.dilation] += dsum * get(forward.weight, channel, tap);
        }
      }
      for (Index t = 0; op.dx && t < span.length; ++t) {
        set(op.dx, span.begin + t, channel, dinputs[forward.history() + t]);
      }
    }
    for (Index tap = 0; op.dweight && tap < forward.taps(); ++tap) {
      set(op.dweight, channel, tap, dweight[tap], true);
    }
  }
}

}  // namespace graft::reference
