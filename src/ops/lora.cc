#include "ops/lora.h"

namespace graft {
namespace {

// A few decoded tokens read both factors once, in one kernel, and need no u.
bool is_decoding(const LoraUpdate::Part& part) {
  return part.lora.in_slot && part.range.count <= LowRankUpdate::kMaxRows;
}

}  // namespace

LoraUpdate::LoraUpdate(Pass& pass, const Module& module, Index rows, Index rows_each)
    : module_(&module),
      segments_(pass.segments),
      of_tokens_(rows == pass.batch.size()),
      rows_each_(rows_each) {
  Index rank = 0;
  for (const Segment& segment : segments_) rank = std::max(rank, segment.lora_of(module).rank());
  if (rank == 0) return;
  u_ = pass.take(pass.compute, rows * rows_each, rank);
  // A served adapter's sums have one order, whoever else is in the batch.
  if (segments_.size() == 1 && !segments_[0].lora_of(module).in_slot)
    fused_ = &segments_[0].loras[module.key];
}

void LoraUpdate::drop_out(Pass& pass, const Part& part, const Matrix& from, const Matrix& to,
                          bool accumulate) const {
  const std::span keys = std::span(of_tokens_ ? pass.batch.token_keys : pass.batch.output_keys)
                             .subspan(part.range.first, part.range.count);
  const Range all{0, from.cols};
  Index col = 0;
  for (const Range& run : module_->inputs.empty() ? std::span(&all, 1) : module_->inputs) {
    pass.run(Dropout{from.col_range(col, run.count), to.col_range(col, run.count), keys,
                     module_->key, pass.batch.dropout, accumulate, run.first});
    col += run.count;
  }
}

// What A reads: the part's rows of `x`, or a copy in scratch memory after dropout.
Matrix LoraUpdate::input_of(Pass& pass, const Part& part, const Matrix& x) const {
  if (pass.batch.dropout == 0) return part.rows(x);
  const Matrix dropped = pass.scratch.take(pass.compute, part.range.count, x.cols);
  drop_out(pass, part, part.rows(x), dropped, false);
  return dropped;
}

void LoraUpdate::find_u(Pass& pass, const Matrix& x, Gemms& gemms) const {
  for_each([&](const Part& part) {
    if (is_decoding(part)) return;
    const Matrix input = input_of(pass, part, x);
    gemms.add({.out = part.narrow(u_), .alpha = part.lora.scale})
        .add(input, part.lora.a.value.transposed());
  });
}

void LoraUpdate::add_if_fused(Gemm& gemm, Index first) const {
  if (fused_ != nullptr) gemm.add(u_, fused_->b.value.row_range(first, gemm.out.cols).transposed());
}

void LoraUpdate::add_unfused(Pass& pass, const Matrix& x, std::span<const LoraUpdate> updates,
                             std::span<const Matrix> ys, Index first) {
  const auto is_unfused = [](const LoraUpdate& update) { return update && !update.fused_; };
  if (std::ranges::none_of(updates, is_unfused)) return;
  Gemms gemms(pass);
  std::array<LowRankUpdate, 64> decoded;
  std::size_t count = 0;
  const auto flush = [&] {
    if (count > 0) pass.run(LowRankUpdates{std::span(decoded).first(std::exchange(count, 0))});
  };
  for (std::size_t i = 0; i < updates.size(); ++i) {
    if (!is_unfused(updates[i])) continue;
    updates[i].for_each([&](const Part& part) {
      const Matrix y = part.rows(ys[i]);
      const Matrix b = part.lora.b.value.row_range(first, y.cols);
      if (!is_decoding(part)) {
        gemms.add({.out = y, .accumulate = true}).add(part.narrow(updates[i].u_), b.transposed());
        return;
      }
      decoded[count++] = {part.rows(x), part.lora.a.value, b, part.lora.scale, y};
      if (count == decoded.size()) flush();
    });
  }
  gemms.run();
  flush();
}

void LoraUpdate::backward_b(const Matrix& dy, Index first, const Matrix& du, Gemms& gemms) const {
  for_each([&](const Part& part) {
    const Parameter b = part.lora.b.row_range(first, dy.cols);
    gemms.add({.out = part.narrow(du), .alpha = part.lora.scale, .accumulate = first > 0})
        .add(part.rows(dy), b.value);
    if (b.trains()) gemms.add(weight_gradient(b.gradient, part.rows(dy), part.narrow(u_)));
  });
}

void LoraUpdate::backward_a(Pass& pass, const Matrix& x, const Matrix& du, Gemms& gemms) const {
  for_each([&](const Part& part) {
    if (!part.lora.trains()) return;
    gemms.add(weight_gradient(part.lora.a.gradient, part.narrow(du), input_of(pass, part, x)));
  });
}

void LoraUpdate::add_input_gradient(Pass& pass, const Matrix& du, const Matrix& dx) const {
  for_each([&](const Part& part) {
    const ArenaScope scope(pass.scratch);
    const Matrix undropped = pass.scratch.take(pass.compute, part.range.count, dx.cols);
    pass.run(Gemm{.out = undropped}.add(part.narrow(du), part.lora.a.value));
    drop_out(pass, part, undropped, part.rows(dx), true);
  });
}

void LoraUpdate::add_looked_up(Pass& pass, const Matrix& y, float scale) const {
  for_each([&](const Part& part) {
    pass.run(Gemm{.out = part.rows(y), .alpha = scale * part.lora.scale, .accumulate = true}.add(
        part.narrow(u_), part.lora.b.value.transposed()));
  });
}

Matrix LoraUpdate::backward_looked_up(Pass& pass, const Matrix& dy, float scale) const {
  const Matrix du = pass.scratch.take(DType::F32, u_.rows, u_.cols);
  Gemms gemms(pass);
  for_each([&](const Part& part) {
    const Lora& lora = part.lora;
    if (!lora.trains()) return;
    gemms.add({.out = part.narrow(du), .alpha = lora.scale}).add(part.rows(dy), lora.b.value);
    gemms.add(weight_gradient(lora.b.gradient, part.rows(dy), part.narrow(u_))).alpha =
        scale * lora.scale;
  });
  gemms.run();
  return du;
}

}  // namespace graft
