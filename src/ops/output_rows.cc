#include "ops/output_rows.h"

namespace graft {

void on_output_rows(Pass& pass, Stream& stream, FunctionRef<void(Stream&)> body) {
  const ArenaScope temporaries(pass.scratch);
  const Indices rows = pass.batch.output_rows;
  Stream own{.data = pass.scratch.take(DType::F32, std::ssize(rows), stream.data.cols),
             .needs_gradient = stream.needs_gradient};
  if (pass.recording) own.gradient = pass.saved.take(DType::F32, own.data.rows, own.data.cols);
  const auto record = [&](const Copy& copy) {
    if (pass.recording && own.needs_gradient)
      pass.tape.record([copy](Pass& back) { back.run(copy); });
  };
  pass.run(Copy{.from = stream.data, .to = own.data, .from_rows = rows});
  record({.from = own.gradient, .to = stream.gradient, .to_rows = rows});
  body(own);
  pass.run(Copy{.from = own.data, .to = stream.data, .to_rows = rows});
  record({.from = stream.gradient, .to = own.gradient, .from_rows = rows});
  stream.needs_gradient = own.needs_gradient;
}

}  // namespace graft
