#include "backend/cuda/fp8_factors.h"

#include <ranges>

namespace graft::cuda {
namespace {

auto low_precision_terms(const Gemm& gemm) {
  return gemm.terms() | std::views::filter(&Term::low_precision);
}

/// `factor_of(term)` has a row for each line.
template <class FactorOf>
Fp8Factor round_factors(Launcher& gpu, const Gemm& gemm, const FactorOf& factor_of) {
  const Matrix first = factor_of(low_precision_terms(gemm).front());
  const bool turns = !first.row_major();
  Index depth = 0;
  for (const Term& term : low_precision_terms(gemm)) depth += term.a.cols;
  constexpr Index kLineAlignment = 16;
  Fp8Rounding job{.stride = round_up(depth, kLineAlignment)};
  job.lines = gpu.take(DType::F32, 1, first.rows * job.stride / Index{sizeof(float)}).data;
  job.scales = gpu.take(DType::F32, 1, round_up(first.rows, HopperTile::kCols)).floats();

  const ArenaScope temporaries(gpu.workspace());
  for (const Term& term : low_precision_terms(gemm)) {
    Matrix& part = job.parts.at(job.count++);
    part = turns ? factor_of(term).transposed() : factor_of(term);
    if (part.type == DType::BF16 && has_aligned_rows(part)) continue;
    const Matrix given = std::exchange(part, gpu.take(DType::BF16, part.rows, part.cols));
    gpu.convert(given, part);
  }
  if (turns) {
    const Matrix maxima = gpu.take(DType::F32, 1, first.rows);
    job.maxima = reinterpret_cast<unsigned*>(maxima.data);
    const Grid patches{
        {ceil_div(first.rows, Fp8Rounding::kPatch), ceil_div(depth, Fp8Rounding::kPatch), 1}};
    gpu.launch(kernel::fill, over_runs(maxima), {maxima, 0});
    gpu.launch(kernel::fp8_column_maxima, patches, job);
    gpu.launch(kernel::round_columns_to_fp8, patches, job);
  } else {
    gpu.launch(kernel::round_rows_to_fp8, over_teams(first.rows, depth / 2), job);
  }
  Matrix lines = Matrix::dense(job.lines, DType::FP8, first.rows, job.stride);
  lines.cols = depth;
  return {lines, job.scales};
}

}  // namespace

bool takes_fp8(const Gemm& gemm) {
  return gemm.has_bytes() && gemm.out.cols % kRun == 0 &&
         std::ranges::all_of(low_precision_terms(gemm),
                             [](const Term& term) { return term.a.cols % kRun == 0; });
}

Fp8Factor round_left_factors(Launcher& gpu, const Gemm& gemm) {
  return round_factors(gpu, gemm, [](const Term& term) { return term.a; });
}

Fp8Factor round_right_factors(Launcher& gpu, const Gemm& gemm) {
  return round_factors(gpu, gemm, [](const Term& term) { return term.b.transposed(); });
}

}  // namespace graft::cuda
