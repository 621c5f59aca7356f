#include "ops/ops.h"

namespace graft {

Value activate(Pass& pass, Nonlinearity function, const Value& x, const Value& up) {
  const Activation op{function, x.data, up.data,
                      pass.scratch.take(pass.compute, x.data.rows, x.data.cols)};
  pass.run(op);
  Value y = pass.value(op.y, x.gradient != nullptr || up.gradient != nullptr);
  if (pass.recording) y.recipe = pass.tape.keep(op);
  if (y.gradient == nullptr) return y;
  pass.tape.record([function, x, up, y](Pass& back) {
    const Matrix dx = back.gradient_or_spare(x);
    const Matrix dup = up.data ? back.gradient_or_spare(up) : Matrix{};
    back.run(ActivationBackward{function, x.data, up.data, y.gradient->matrix, dx, dup});
  });
  return y;
}

}  // namespace graft
