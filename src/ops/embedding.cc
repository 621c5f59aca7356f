#include "ops/lora.h"
#include "ops/mixed_lora.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

void look_up(Pass& pass, const Module& table, const OwnIds& own, float scale, Residual& residual,
             bool add) {
  const Indices ids = own.ids;
  const Matrix mask = own.mask;
  const Lora& lora = table.lora;
  pass.run(Copy{.from = table.weight.value.transposed(),
                .to = residual.data,
                .from_rows = ids,
                .accumulate = add,
                .scale = scale,
                .row_scales = mask});
  const auto add_update = [&](Index first, Index count, const Lora& update) {
    const Matrix rows = pass.take(pass.compute, count, update.rank());
    pass.run(Copy{.from = update.a.value.transposed(),
                  .to = rows,
                  .from_rows = ids.subspan(first, count),
                  .row_scales = mask.row_range(first, count)});
    const Matrix out = residual.data.row_range(first, count);
    pass.run(Gemm{.out = out, .alpha = scale * update.scale, .accumulate = true}.add(
        rows, update.b.value.transposed()));
    return rows;
  };
  const Matrix u = lora ? add_update(0, residual.data.rows, lora) : Matrix{};
  for_each_adapted(pass.batch, table, residual.data.rows, add_update);
  if (!pass.recording || !table.trains()) return;

  residual.needs_gradient = true;
  pass.tape.record([&table, &lora, ids, mask, scale, u, dresidual = residual.gradient](Pass& back) {
    const auto add_to_ids = [&](const Matrix& from, const Matrix& gradient) {
      back.run(Copy{.from = from,
                    .to = gradient.transposed(),
                    .to_rows = ids,
                    .accumulate = true,
                    .scale = scale,
                    .row_scales = mask});
    };
    if (table.weight.trains()) add_to_ids(dresidual, table.weight.gradient);
    if (!lora.trains()) return;
    const Matrix dy = back.in_compute_type(dresidual);
    const Matrix du = back.scratch.take(DType::F32, u.rows, u.cols);
    Gemms gemms;
    gemms.add({.out = du, .alpha = lora.scale}).add(dy, lora.b.value);
    gemms.add(weight_gradient(lora.b.gradient, dy, u)).alpha = scale * lora.scale;
    gemms.run(back);
    add_to_ids(du, lora.a.gradient);
  });
}

}  // namespace

void embed(Pass& pass, const Module& table, Indices ids, float scale, Residual& residual,
           bool add) {
  const SublayerScope scope(pass);
  look_up(pass, table, {ids}, scale, residual, add);
}

void embed_tokens(Pass& pass, const Module& table, float scale, Residual& residual) {
  if (!pass.splits_tensors()) return embed(pass, table, pass.batch.tokens, scale, residual, false);
  const SublayerScope scope(pass);
  Residual share = begin_partial_sum(pass, residual);
  look_up(pass, table, own_ids(pass, pass.batch.tokens, 0, pass.peers->own_tokens), scale, share,
          true);
  pass.run(Fill{residual.data, 0});
  add_partial_sums(pass, share, residual);
}

}  // namespace graft
