#include "ops/lora.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

void look_up(Pass& pass, const Module& table, const OwnIds& own, float scale, Residual& residual,
             bool add) {
  const Indices ids = own.ids;
  const Matrix mask = own.mask;

  pass.run(Copy{.from = table.weight.value.transposed(),
                .to = residual.data,
                .from_rows = ids,
                .accumulate = add,
                .scale = scale,
                .row_scales = mask});
  const LoraUpdate lora(pass, table, residual.data.rows);
  lora.for_each([&](const LoraUpdate::Part& part) {
    pass.run(Copy{.from = part.lora.a.value.transposed(),
                  .to = part.narrow(lora.u()),
                  .from_rows = ids.subspan(part.range.first, part.range.count),
                  .row_scales = part.rows(mask)});
  });
  lora.add_looked_up(pass, residual.data, scale);
  if (!pass.recording || !pass.trains(table)) return;

  residual.needs_gradient = true;
  pass.tape.record([&table, lora, ids, mask, scale, dy = residual.gradient](Pass& back) {
    const auto add_to_ids = [&](const Matrix& from, Range rows, const Parameter& to) {
      if (!to.trains()) return;
      back.run(Copy{.from = from,
                    .to = to.gradient.transposed(),
                    .to_rows = ids.subspan(rows.first, rows.count),
                    .accumulate = true,
                    .scale = scale,
                    .row_scales = mask.row_range(rows.first, rows.count)});
    };
    add_to_ids(dy, {0, dy.rows}, table.weight);
    if (!lora) return;
    const Matrix du = lora.backward_looked_up(back, back.in_compute_type(dy), scale);
    lora.for_each([&](const LoraUpdate::Part& part) {
      add_to_ids(part.narrow(du), part.range, part.lora.a);
    });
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
  Residual partial = begin_partial_sum(pass, residual);
  look_up(pass, table, own_ids(pass, pass.batch.tokens, 0, pass.peers->own_tokens), scale, partial,
          true);
  pass.run(Fill{residual.data, 0});
  add_partial_sums(pass, partial, residual);
}

}  // namespace graft
