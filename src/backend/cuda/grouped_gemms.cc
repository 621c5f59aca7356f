#include "backend/cuda/grouped_gemms.h"

#include "backend/cuda/gemms.h"
#include "backend/cuda/skinny_gemms.h"
#include "backend/cuda/tensor_maps.h"
#include "backend/cuda/weight_strips.h"

namespace graft::cuda {
namespace {

Matrix lines_of(const Matrix& factor, bool by_rows) {
  return by_rows ? factor : factor.transposed();
}

bool is_readable(std::span<const Matrix> factors, bool by_rows) {
  return std::ranges::all_of(factors, [=](const Matrix& factor) {
    return factor.type == DType::BF16 && has_aligned_rows(lines_of(factor, by_rows));
  });
}

/// Of the factors where they lie or, if TMA cannot read them there, of a copy in the workspace.
std::span<const TensorMap> maps_of(Launcher& gpu, std::span<const Matrix> factors, bool by_rows) {
  const auto lines = [&](Index expert) { return lines_of(factors[expert], by_rows); };
  const Index count = std::ssize(factors);
  const Index each = lines(0).rows;
  Matrix copy;
  if (!is_readable(factors, by_rows)) {
    copy = gpu.take(DType::BF16, count * each, lines(0).cols);
    gpu.convert(count, lines, copy);
  }
  std::vector<TensorMap> maps(count);
  for (Index i = 0; i < count; ++i) {
    maps[i] = map_of(copy ? copy.row_range(i * each, each) : lines(i), HopperTile::kRightLines);
  }
  return gpu.staged(std::span<const TensorMap>(maps));
}

}  // namespace

GroupedSum& GroupedSum::add(const Matrix& a, FunctionRef<Matrix(Index)> b) {
  gemm_.terms.at(gemm_.term_count++).a = a;
  for (Index expert = 0; expert < experts(); ++expert) factors_.push_back(b(expert));
  return *this;
}

bool GroupedSum::is_skinny() const {
  bool is = gemm_.out.rows <= SkinnyWork::kFewRows * experts();
  for (int i = 0; i < gemm_.term_count; ++i) {
    is = is && std::ranges::all_of(factors(i), [&](const Matrix& b) {
           return is_skinny_term({gemm_.terms[i].a, b}, i);
         });
  }
  return is;
}

bool GroupedSum::fits_hopper() const {
  const Matrix& out = gemm_.out;
  return gpu_.on_hopper() && out.type == DType::BF16 && has_aligned_rows(out) &&
         out.cols % kRun == 0 && (!gemm_.bias || gemm_.bias.type == DType::F32) &&
         std::ranges::all_of(std::span(gemm_.terms).first(gemm_.term_count),
                             [](const GroupedTerm& term) { return has_aligned_rows(term.a); });
}

void GroupedSum::run_on_hopper(Index first, Index count) {
  // The first term has the weights, which are the ones not to copy.
  const bool by_rows = factors_.front().row_major();
  const auto own = [&](int term) { return factors(term).subspan(first, count); };
  Index copied = 0;
  for (int i = 0; i < gemm_.term_count; ++i) {
    if (!is_readable(own(i), by_rows)) copied += count * own(i).front().size();
  }
  if (count > 1 && copied > 4 * gpu_.max_temporary_values()) {
    run_on_hopper(first, count / 2);
    return run_on_hopper(first + count / 2, count - count / 2);
  }

  const ArenaScope temporaries(gpu_.workspace());
  HopperGrouped job{.term_count = gemm_.term_count,
                    .starts = gemm_.starts.subspan(first, count + 1),
                    .out = gemm_.out,
                    .alpha = gemm_.alpha,
                    .bias = gemm_.bias.row_range(first, count)};
  for (int i = 0; i < gemm_.term_count; ++i) {
    const Matrix& a = gemm_.terms[i].a;
    job.terms[i] = {map_of(a, HopperTile::kRows), maps_of(gpu_, own(i), by_rows),
                    static_cast<int>(a.cols)};
  }
  gpu_.launch(by_rows ? kernel::hopper_grouped_by_rows : kernel::hopper_grouped_by_columns,
              {{gpu_.multiprocessors(), 1, 1}, {HopperTile::kThreads, 1}, kHopperSharedBytes}, job);
}

void GroupedSum::run() {
  const Matrix& out = gemm_.out;
  if (out.size() == 0) return;
  const bool skinny = is_skinny();
  // With about one row each, an expert's weights would not be shared in a tile either.
  const bool few_rows = out.rows <= experts() && std::ranges::all_of(factors_, has_whole_columns);
  if (!skinny && out.rows > experts() && fits_hopper()) return run_on_hopper(0, experts());

  for (int i = 0; i < gemm_.term_count; ++i) {
    gemm_.terms[i].b =
        gpu_.staged_matrices(experts(), [&](Index expert) { return factors(i)[expert]; });
  }
  if (skinny) {
    int warp_bytes = 0;
    for (const Matrix& b : factors(0)) {
      warp_bytes = std::max(warp_bytes, WeightStage::of(b.type).warp_bytes());
    }
    const Index strips = ceil_div(out.cols, SkinnyWork::kWarpColumns);
    gpu_.launch(kernel::grouped_skinny, over_strips(gpu_, strips, out.rows, warp_bytes), gemm_);
  } else if (few_rows) {
    gpu_.launch(kernel::grouped_few_rows,
                over_teams(out.cols, gemm_.terms[0].a.cols).times(out.rows), gemm_);
  } else {
    const bool decodes = std::ranges::any_of(factors_, is_quantized, &Matrix::type);
    gpu_.launch(gpu_.compute_type() == DType::F32 ? kernel::grouped_tiles_f32
                : decodes                         ? kernel::grouped_tiles_quantized
                                                  : kernel::grouped_tiles_bf16,
                over_tiles(first_tile(out.rows, experts(), kTile), out.cols), gemm_);
  }
}

}  // namespace graft::cuda
