#include "ops/mixed_lora.h"

#include <array>

namespace graft {
namespace {

void add_by_products(Pass& pass, const LowRankUpdate& update) {
  const ArenaScope scope(pass.scratch);
  const Matrix u = pass.scratch.take(pass.compute, update.x.rows, update.a.rows);
  pass.run(Gemm{.out = u, .alpha = update.scale}.add(update.x, update.a.transposed()));
  pass.run(Gemm{.out = update.y, .accumulate = true}.add(u, update.b.transposed()));
}

}  // namespace

void add_run_updates(Pass& pass, const Matrix& x, std::span<const AdaptedOutput> outputs) {
  if (pass.batch.adapters.empty()) return;
  ensure(!pass.recording, "a batch with several adapters not to train");
  std::array<LowRankUpdate, 64> updates;
  std::size_t count = 0;
  const auto flush = [&] {
    if (count > 0) pass.run(LowRankUpdates{std::span(updates).first(std::exchange(count, 0))});
  };
  for (const AdaptedOutput& output : outputs) {
    const auto add = [&](Index first, Index rows, const Lora& lora) {
      const LowRankUpdate update{x.row_range(first, rows), lora.a.value, lora.b.value, lora.scale,
                                 output.y.row_range(first, rows)};
      if (rows > LowRankUpdate::kMaxRows) return add_by_products(pass, update);
      updates[count++] = update;
      if (count == updates.size()) flush();
    };
    for_each_adapted(pass.batch, *output.module, x.rows, add);
  }
  flush();
}

}  // namespace graft
