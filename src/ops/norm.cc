#include "ops/ops.h"

namespace graft {
namespace {

// `dx_of(pass)` gives the memory for the input's gradient, or nothing.
template <class InputGradient>
Value normalize(Pass& pass, const Matrix& x, const Module& module, const NormSettings& settings,
                bool input_trains, bool accumulate, const InputGradient& dx_of) {
  Norm op{.x = x,
          .weight = module.weight.value,
          .bias = module.bias.value,
          .epsilon = settings.epsilon,
          .centered = settings.centered,
          .y = pass.take(pass.compute, x.rows, x.cols)};
  const Value y = pass.value(op.y, input_trains || module.trains());
  if (y.gradient != nullptr) {
    op.normalized = pass.saved.take(pass.compute, x.rows, x.cols);
    op.inverse_deviation = pass.saved.take(DType::F32, x.rows, x.cols / op.weight.cols);
    pass.tape.record([op, y, &module, accumulate, dx_of](Pass& back) {
      const Matrix dx = dx_of(back);
      back.run(NormBackward{.dy = y.gradient->matrix,
                            .normalized = op.normalized,
                            .inverse_deviation = op.inverse_deviation,
                            .weight = op.weight,
                            .centered = op.centered,
                            .dx = dx,
                            .accumulate = accumulate && dx,
                            .dweight = module.weight.gradient,
                            .dbias = module.bias.gradient});
    });
  }
  pass.run(op);
  return y;
}

}  // namespace

Value norm(Pass& pass, const Stream& stream, const Module& module, const NormSettings& settings) {
  const Matrix dx = stream.needs_gradient ? stream.gradient : Matrix{};
  return normalize(pass, stream.data, module, settings, stream.needs_gradient, true,
                   [dx](Pass& /*back*/) { return dx; });
}

Value norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings) {
  return normalize(pass, x.data, module, settings, x.gradient != nullptr, false,
                   [x](Pass& back) { return back.gradient_for(x); });
}

}  // namespace graft
