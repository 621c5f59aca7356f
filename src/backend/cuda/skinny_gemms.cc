#include "backend/cuda/skinny_gemms.h"

#include <ranges>

#include "backend/cuda/gemms.h"
#include "backend/cuda/weight_strips.h"

namespace graft::cuda {
namespace {

constexpr Index kMaxRank = 128;

// Beyond, cuBLASLt is as fast, or pays for the bf16 copy that it needs.
Index max_rows(DType weights) {
  return is_quantized(weights) ? 2 * SkinnyWork::kBlockRows : SkinnyWork::kFewRows;
}

bool is_skinny(const Gemm& gemm) {
  const std::span<const Term> terms = gemm.terms();
  return (terms.size() == 1 || (terms.size() == 2 && is_skinny_term(terms[1], 1))) &&
         gemm.out.rows > 0 && gemm.out.rows <= max_rows(terms[0].b.type) && gemm.out.row_major() &&
         is_skinny_term(terms[0], 0);
}

template <class Value>
Index max_of(const SkinnyWork& work, const Value& value) {
  Index max = 0;
  for (int i = 0; i < work.count; ++i) {
    max = std::max<Index>(max, value(WeightStage::of(work.gemms[i].layer.b.type)));
  }
  return max;
}

Index column_tiles(const SkinnyWork& work, Index width) {
  Index tiles = 0;
  for (int i = 0; i < work.count; ++i) tiles += ceil_div(work.gemms[i].out.cols, width);
  return tiles;
}

/// What leaves the busiest multiprocessor the least to do. It needs two blocks to keep busy, and a
/// block's start and partial sums take about as long as two stages.
Index best_splits(Index blocks, Index stages, Index multiprocessors) {
  const auto cost = [=](Index splits) {
    return std::max<Index>(ceil_div(blocks * splits, multiprocessors), 2) *
           (ceil_div(stages, splits) + 2);
  };
  return std::ranges::min(std::views::iota(Index{1}, stages + 1), {}, cost);
}

void multiply_in_splits(Launcher& gpu, SkinnyWork& work, Index warp_bytes) {
  constexpr int kAcross = SkinnyWork::kBlockColumns / kRun;
  constexpr int kDown = kBlockThreads / kAcross;
  const Matrix& x = work.gemms[0].layer.a;
  const ArenaScope temporaries(gpu.workspace());
  const Index across = column_tiles(work, SkinnyWork::kBlockColumns);
  const Index down = ceil_div(x.rows, SkinnyWork::kBlockRows);
  const Index stages =
      ceil_div(x.cols, max_of(work, [](WeightStage stage) { return stage.values; }));
  const Index splits = best_splits(across * down, stages, gpu.multiprocessors());
  work.splits = static_cast<int>(splits);
  work.partials = gpu.take(DType::F32, splits * x.rows, across * SkinnyWork::kBlockColumns);
  const Index shared_rows = round_up(std::min<Index>(x.rows, SkinnyWork::kBlockRows), kDown);
  const Index shared_bytes = float_bytes(DType::BF16, 2 * shared_rows * SkinnyWork::kStep) +
                             kBlockThreads / kWarp * warp_bytes;
  gpu.launch(kernel::skinny_partials, {{across, splits, down}, {kBlockThreads, 1}, shared_bytes},
             work);
  gpu.launch(kernel::skinny_sums, {{across, ceil_div(x.rows, kDown), 1}, {kAcross, kDown}}, work);
}

}  // namespace

bool is_skinny_term(const Term& term, int index) {
  const auto& [a, b, low_precision] = term;
  if (a.type != DType::BF16 || !a.row_major()) return false;
  if (index > 0) {
    return index == 1 && a.cols <= kMaxRank && !is_quantized(b.type) && has_whole_columns(b);
  }
  return starts_line(a.data) && starts_line(a.at(1)) && has_strips(b);
}

std::size_t multiply_skinny(Launcher& gpu, std::span<const Gemm> gemms) {
  SkinnyWork work;
  const Matrix& x = gemms.front().term_list[0].a;
  for (const Gemm& gemm : gemms.first(std::min(gemms.size(), work.gemms.size()))) {
    const Term& layer = gemm.term_list[0];
    if (!is_skinny(gemm) || !same_shape(layer.a, x)) break;
    work.gemms[work.count++] = {gemm.out,
                                {layer.a, gpu.staged(layer.b)},
                                gemm.term_count > 1 ? gemm.term_list[1] : Term{},
                                gemm.bias,
                                gemm.alpha,
                                gemm.accumulate};
  }
  if (work.count == 0) return 0;
  const auto warp_bytes =
      static_cast<int>(max_of(work, [](WeightStage stage) { return stage.warp_bytes(); }));
  if (x.rows > SkinnyWork::kFewRows) {
    multiply_in_splits(gpu, work, warp_bytes);
  } else {
    const Index strips = column_tiles(work, SkinnyWork::kWarpColumns);
    gpu.launch(kernel::skinny_few_rows, over_strips(gpu, strips, 1, warp_bytes), work);
  }
  return work.count;
}

}  // namespace graft::cuda
