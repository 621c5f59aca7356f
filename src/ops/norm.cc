#include "ops/ops.h"

namespace graft {
namespace {

Norm norm_of(const Matrix& x, const Module& module, const NormSettings& settings, const Matrix& y) {
  return {.x = x,
          .weight = module.weight.value,
          .bias = module.bias.value,
          .epsilon = settings.epsilon,
          .centered = settings.centered,
          .y = y,
          .offset = settings.offset,
          .group = settings.group};
}

Norm norm_of(Pass& pass, const Matrix& x, const Module& module, const NormSettings& settings) {
  return norm_of(x, module, settings, pass.take(pass.compute, x.rows, x.cols));
}

// `dx_of(pass)` gives the memory for the input's gradient, or nothing.
template <class InputGradient>
Value normalize(Pass& pass, Norm op, const Module& module, bool input_trains, bool adds_to_dx,
                const InputGradient& dx_of) {
  const Value y = pass.value(op.y, input_trains || module.trains());
  if (y.gradient != nullptr) {
    op.normalized = pass.saved.take(pass.compute, op.x.rows, op.x.cols);
    op.inverse_deviation = pass.saved.take(DType::F32, op.x.rows, op.x.cols / op.width());
    pass.tape.record([op, y, dweight = module.weight.gradient, dbias = module.bias.gradient,
                      adds_to_dx, dx_of](Pass& back) {
      const Matrix dx = dx_of(back);
      back.run(NormBackward{.dy = y.gradient->matrix,
                            .normalized = op.normalized,
                            .inverse_deviation = op.inverse_deviation,
                            .weight = op.weight,
                            .centered = op.centered,
                            .dx = dx,
                            .accumulate = adds_to_dx && dx,
                            .dweight = dweight,
                            .dbias = dbias,
                            .offset = op.offset,
                            .group = op.group});
    });
  }
  pass.run(op);
  return y;
}

Value normalize(Pass& pass, const Norm& op, const Module& module, const Value& x) {
  return normalize(pass, op, module, x.gradient != nullptr, false,
                   [x](Pass& back) { return back.gradient_for(x); });
}

}  // namespace

Value norm(Pass& pass, const Residual& residual, const Module& module,
           const NormSettings& settings) {
  const Matrix dx = residual.needs_gradient ? residual.gradient : Matrix{};
  return normalize(pass, norm_of(pass, residual.data, module, settings), module,
                   residual.needs_gradient, true, [dx](Pass& /*back*/) { return dx; });
}

Value norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings) {
  return normalize(pass, norm_of(pass, x.data, module, settings), module, x);
}

Value weightless_norm(Pass& pass, const Value& x, Index width, float epsilon) {
  const Module ones{.weight = {pass.take(DType::F32, 1, width)}};
  pass.run(Fill{ones.weight.value, 1});
  return norm(pass, x, ones, {epsilon});
}

void add_norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings,
              Residual& residual) {
  Norm op = norm_of(x.data, module, settings, residual.data);
  op.accumulate = true;
  const Value y = normalize(pass, op, module, x);
  if (y.gradient == nullptr) return;
  y.gradient->matrix = residual.gradient;
  residual.needs_gradient = true;
}

}  // namespace graft
