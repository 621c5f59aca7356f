#include "ops/output_rows.h"

namespace graft {

void on_output_rows(Pass& pass, Residual& residual, FunctionRef<void(Residual&)> body) {
  const ArenaScope temporaries(pass.scratch);
  const Indices rows = pass.batch.output_rows;
  Residual own{.data = pass.scratch.take(DType::F32, std::ssize(rows), residual.data.cols),
               .needs_gradient = residual.needs_gradient};
  if (pass.recording) own.gradient = pass.saved.take(DType::F32, own.data.rows, own.data.cols);
  const auto record = [&](const Copy& copy) {
    if (pass.recording && own.needs_gradient)
      pass.tape.record([copy](Pass& back) { back.run(copy); });
  };
  pass.run(Copy{.from = residual.data, .to = own.data, .from_rows = rows});
  record({.from = own.gradient, .to = residual.gradient, .to_rows = rows});
  body(own);
  pass.run(Copy{.from = own.data, .to = residual.data, .to_rows = rows});
  record({.from = residual.gradient, .to = own.gradient, .from_rows = rows});
  residual.needs_gradient = own.needs_gradient;
}

}  // namespace graft
