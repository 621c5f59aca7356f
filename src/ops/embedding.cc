#include "ops/lora.h"
#include "ops/mixed_lora.h"
#include "ops/ops.h"

namespace graft {

void embed(Pass& pass, const Module& table, Indices ids, float scale, Stream& stream, bool add) {
  const SublayerScope scope(pass);
  const Lora& lora = table.lora;
  pass.run(Copy{.from = table.weight.value.transposed(),
                .to = stream.data,
                .from_rows = ids,
                .accumulate = add,
                .scale = scale});
  const auto add_update = [&](Index first, Index count, const Lora& own) {
    const Matrix rows = pass.take(pass.compute, count, own.rank());
    pass.run(
        Copy{.from = own.a.value.transposed(), .to = rows, .from_rows = ids.subspan(first, count)});
    const Matrix out = stream.data.row_range(first, count);
    pass.run(Product{.out = out, .alpha = scale * own.scale, .accumulate = true}.add(
        rows, own.b.value.transposed()));
    return rows;
  };
  const Matrix u = lora ? add_update(0, stream.data.rows, lora) : Matrix{};
  for_each_adapted(pass.batch, table, stream.data.rows, add_update);
  if (!pass.recording || !table.trains()) return;

  stream.needs_gradient = true;
  pass.tape.record([&table, &lora, ids, scale, u, dstream = stream.gradient](Pass& back) {
    const auto add_to_ids = [&](const Matrix& from, const Matrix& gradient) {
      back.run(Copy{.from = from,
                    .to = gradient.transposed(),
                    .to_rows = ids,
                    .accumulate = true,
                    .scale = scale});
    };
    if (table.weight.trains()) add_to_ids(dstream, table.weight.gradient);
    if (!lora.trains()) return;
    const Matrix dy = back.in_compute_type(dstream);
    const Matrix du = back.scratch.take(DType::F32, u.rows, u.cols);
    Products products;
    products.add({.out = du, .alpha = lora.scale}).add(dy, lora.b.value);
    products.add(weight_gradient(lora.b.gradient, dy, u)).alpha = scale * lora.scale;
    products.run(back);
    add_to_ids(du, lora.a.gradient);
  });
}

}  // namespace graft
