#include "backend/cuda/thin_gemms.h"

#include "backend/cuda/gemms.h"

namespace graft::cuda {

bool ThinGemmBatch::add(Gemm gemm) {
  if (gpu_.compute_type() != DType::BF16 || gemm.term_count != 1 || gemm.bias ||
      !is_long(gemm.terms().front()) || (gemm.accumulate && gemm.out.type != DType::F32)) {
    return false;
  }
  // The gradient of A. With other weights few rows are a step of decoding, which cuBLASLt does
  // well.
  if (gemm.accumulate && !gemm.terms().front().a.row_major() && gemm.out.rows < gemm.out.cols) {
    gemm = transposed(gemm);
  }
  const Term& term = gemm.terms().front();
  if (gemm.out.cols > ThinGemms::kMaxCols || is_quantized(term.a.type) || is_quantized(term.b.type))
    return false;
  if (count_ == std::ssize(job_.items)) launch();
  job_.items[count_++] = {term.a, term.b, gemm.out, gemm.alpha, gemm.accumulate};
  return true;
}

void ThinGemmBatch::launch() {
  if (count_ == 0) return;
  using Job = ThinGemms;
  constexpr Index kWarps = kBlockThreads / kWarp;
  // Adding up more would take longer than reading the factor.
  constexpr Index kMaxSplits = 16;
  const std::span items = std::span(job_.items).first(count_);
  const auto tiles_of = [](const Job::Item& item) { return ceil_div(item.a.rows, Job::kRows); };
  const auto panels_of = [](const Job::Item& item) { return ceil_div(item.a.cols, Job::kSteps); };
  Index all_panels = 0;
  for (const Job::Item& item : items) all_panels += tiles_of(item) * panels_of(item);
  const Index wanted = 3 * gpu_.multiprocessors();

  const ArenaScope temporaries(gpu_.workspace());
  std::span<unsigned> counts = gpu_.counts();
  Index blocks = 0;
  for (Job::Item& item : items) {
    const Index tiles = tiles_of(item);
    const Index panels = panels_of(item);
    const bool may_split = tiles * kWarps <= std::ssize(counts);
    const Index each =
        may_split ? std::max(ceil_div(all_panels, wanted), ceil_div(panels, kMaxSplits)) : panels;
    item.splits = static_cast<int>(ceil_div(panels, each));
    item.steps_each = static_cast<int>(ceil_div(panels, item.splits) * Job::kSteps);
    item.blocks = static_cast<int>(tiles * item.splits);
    blocks += item.blocks;
    if (item.splits == 1) continue;
    item.partials = gpu_.take(DType::F32, Index{item.blocks} * Job::kRows, item.out.cols).floats();
    item.counts = counts.data();
    counts = counts.subspan(tiles * kWarps);
  }
  gpu_.launch(kernel::thin_gemms, {{blocks, 1, 1}, {kBlockThreads, 1}, Job::kSharedBytes}, job_);
  job_ = {};
  count_ = 0;
}

}  // namespace graft::cuda
