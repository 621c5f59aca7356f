#include "ops/lora.h"
#include "ops/mixed_lora.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

void look_up(Pass& pass, const Module& table, const OwnIds& own, float scale, Stream& stream,
             bool add) {
  const Indices ids = own.ids;
  const Matrix mask = own.mask;
  const Lora& lora = table.lora;
  pass.run(Copy{.from = table.weight.value.transposed(),
                .to = stream.data,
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
    const Matrix out = stream.data.row_range(first, count);
    pass.run(Product{.out = out, .alpha = scale * update.scale, .accumulate = true}.add(
        rows, update.b.value.transposed()));
    return rows;
  };
  const Matrix u = lora ? add_update(0, stream.data.rows, lora) : Matrix{};
  for_each_adapted(pass.batch, table, stream.data.rows, add_update);
  if (!pass.recording || !table.trains()) return;

  stream.needs_gradient = true;
  pass.tape.record([&table, &lora, ids, mask, scale, u, dstream = stream.gradient](Pass& back) {
    const auto add_to_ids = [&](const Matrix& from, const Matrix& gradient) {
      back.run(Copy{.from = from,
                    .to = gradient.transposed(),
                    .to_rows = ids,
                    .accumulate = true,
                    .scale = scale,
                    .row_scales = mask});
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

}  // namespace

void embed(Pass& pass, const Module& table, Indices ids, float scale, Stream& stream, bool add) {
  const SublayerScope scope(pass);
  look_up(pass, table, {ids}, scale, stream, add);
}

void embed_tokens(Pass& pass, const Module& table, float scale, Stream& stream) {
  if (!pass.splits_tensors()) return embed(pass, table, pass.batch.tokens, scale, stream, false);
  const SublayerScope scope(pass);
  Stream share = begin_share(pass, stream);
  look_up(pass, table, own_ids(pass, pass.batch.tokens, 0, pass.peers->own_tokens), scale, share,
          true);
  pass.run(Fill{stream.data, 0});
  add_shares(pass, share, stream);
}

}  // namespace graft
