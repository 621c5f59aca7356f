// Chooses a kernel for each GEMM. Where none of ours takes it whole, its long sums go to
// cuBLASLt, and its short ones to our tiles, which also add the bias and round the whole once.

#include "backend/cuda/gemms.h"

#include "backend/cuda/hopper_gemms.h"
#include "backend/cuda/skinny_gemms.h"
#include "backend/cuda/thin_gemms.h"
#include "base/range.h"

namespace graft::cuda {
namespace {

// cuBLASLt is better from a few rows on, unless the weights must first be decoded for it.
bool has_few_rows(const Gemm& gemm, DType compute) {
  const auto is_plain = [=](const Term& term) { return !is_long(term) || term.b.type == compute; };
  const Index max_rows = std::ranges::all_of(gemm.terms(), is_plain) ? kFewRows : 4 * kFewRows;
  return gemm.out.rows <= max_rows && std::ranges::all_of(gemm.terms(), [=](const Term& term) {
           return term.a.type == compute && term.a.row_major() && has_whole_columns(term.b);
         });
}

Gemm with_scales_staged(Launcher& gpu, Gemm gemm) {
  for (Term& term : std::span(gemm.term_list).first(gemm.term_count)) {
    term.a = gpu.staged(term.a);
    term.b = gpu.staged(term.b);
  }
  return gemm;
}

Matrix in_compute_type(Launcher& gpu, const Matrix& factor) {
  if (factor.type == gpu.compute_type()) return factor;
  if (!factor.row_major()) return in_compute_type(gpu, factor.transposed()).transposed();
  const Matrix copy = gpu.take(gpu.compute_type(), factor.rows, factor.cols);
  gpu.convert(factor, copy);
  return copy;
}

void multiply_in_tiles(Launcher& gpu, Gemm gemm, const Matrix& addend = {}) {
  const ArenaScope temporaries(gpu.workspace());
  for (Term& term : std::span(gemm.term_list).first(gemm.term_count)) {
    for (Matrix* factor : {&term.a, &term.b}) {
      if (is_quantized(factor->type)) *factor = in_compute_type(gpu, *factor);
    }
  }
  gpu.launch(gpu.compute_type() == DType::BF16 ? kernel::tiles_bf16 : kernel::tiles_f32,
             over_tiles(ceil_div(gemm.out.rows, kTile), gemm.out.cols), {gemm, addend});
}

void add_long_term(Launcher& gpu, const Term& term, const Matrix& out, float alpha,
                   bool accumulate) {
  const ArenaScope temporaries(gpu.workspace());
  const BlasGemm gemm{in_compute_type(gpu, term.a), in_compute_type(gpu, term.b), out, alpha,
                      accumulate};
  if (gpu.queue().multiply(gemm)) return;
  multiply_in_tiles(gpu,
                    Gemm{.out = out, .alpha = alpha, .accumulate = accumulate}.add(gemm.a, gemm.b));
}

/// Whether the long terms can add up in the output itself with no rounding in between.
bool sums_in_place(const Gemm& gemm) {
  return gemm.out.type == DType::F32 || (gemm.term_count == 1 && !gemm.bias);
}

Gemm part_of(Gemm gemm, Range rows, Range cols) {
  gemm.out = gemm.out.block(rows.first, rows.count, cols.first, cols.count);
  gemm.bias = gemm.bias.col_range(cols.first, cols.count);
  for (Term& term : std::span(gemm.term_list).first(gemm.term_count)) {
    term.a = term.a.row_range(rows.first, rows.count);
    term.b = term.b.col_range(cols.first, cols.count);
  }
  return gemm;
}

/// Halves a GEMM whose temporaries would be too large, and tells whether it did.
bool multiply_halves(Launcher& gpu, const Gemm& gemm, bool keeps_sums) {
  const Index max_values = gpu.max_temporary_values();
  const Index m = gemm.out.rows;
  const Index n = gemm.out.cols;
  const auto is_huge = [&](Matrix Term::*factor) {
    return std::ranges::any_of(gemm.terms(), [&](const Term& term) {
      return (term.*factor).type != gpu.compute_type() && (term.*factor).size() > max_values;
    });
  };
  const bool sums_are_huge = keeps_sums && !sums_in_place(gemm) && m * n > max_values;
  const bool cuts_cols = n > kTile && (is_huge(&Term::b) || (sums_are_huge && n >= m));
  const bool cuts_rows = m > kTile && (is_huge(&Term::a) || sums_are_huge);
  if (!cuts_cols && !cuts_rows) return false;
  const Index all = cuts_cols ? n : m;
  const Index half = round_up(all / 2, kTile);
  for (const Range part : {Range{0, half}, Range{half, all - half}}) {
    const Gemm own = cuts_cols ? part_of(gemm, {0, m}, part) : part_of(gemm, part, {0, n});
    multiply(gpu, {&own, 1});
  }
  return true;
}

void multiply_few_rows(Launcher& gpu, const Gemm& gemm) {
  const Matrix& out = gemm.out;
  const Index longest =
      std::ranges::max(gemm.terms(), {}, [](const Term& term) { return term.a.cols; }).a.cols;
  gpu.launch(kernel::few_rows, over_teams(out.cols * ceil_div(out.rows, kFewRows), longest),
             with_scales_staged(gpu, gemm));
}

/// A layer whose f32 sums would not stay in the cache. Its update is written first, and cuBLASLt
/// adds to that: 6 bytes of traffic for each value, where the sums would take 10.
bool starts_with_update(const Gemm& gemm) {
  const std::span<const Term> terms = gemm.terms();
  return gemm.out.type == DType::BF16 && gemm.out.size() >= Gemm::kLargeOutput &&
         terms.size() == 2 && is_long(terms[0]) && !is_long(terms[1]) && !gemm.bias &&
         !gemm.accumulate;
}

void multiply_term_by_term(Launcher& gpu, const Gemm& gemm) {
  const Matrix& out = gemm.out;
  if (std::ranges::none_of(gemm.terms(), is_long)) return multiply_in_tiles(gpu, gemm);
  if (starts_with_update(gemm)) {
    const Term& update = gemm.terms().back();
    multiply_in_tiles(gpu, Gemm{.out = out, .alpha = gemm.alpha}.add(update.a, update.b));
    return add_long_term(gpu, gemm.terms().front(), out, gemm.alpha, true);
  }
  if (multiply_halves(gpu, gemm, true)) return;

  const ArenaScope temporaries(gpu.workspace());
  const bool in_place = sums_in_place(gemm);
  const Matrix sums = in_place ? out : gpu.take(DType::F32, out.rows, out.cols);
  Gemm rest{.out = out,
            .alpha = gemm.alpha,
            .bias = gemm.bias,
            .accumulate = in_place || gemm.accumulate};
  bool has_sums = in_place && gemm.accumulate;
  for (const Term& term : gemm.terms()) {
    if (is_long(term)) {
      add_long_term(gpu, term, sums, gemm.alpha, std::exchange(has_sums, true));
    } else {
      rest.add(term.a, term.b);
    }
  }
  if (!in_place || rest.term_count > 0 || rest.bias)
    multiply_in_tiles(gpu, rest, in_place ? Matrix{} : sums);
}

}  // namespace

Gemm transposed(Gemm gemm) {
  gemm.out = gemm.out.transposed();
  for (Term& term : std::span(gemm.term_list).first(gemm.term_count)) {
    term = {term.b.transposed(), term.a.transposed()};
  }
  return gemm;
}

void multiply(Launcher& gpu, std::span<const Gemm> gemms) {
  const ArenaScope temporaries(gpu.workspace());
  ThinGemmBatch thin(gpu);
  HopperGemms hopper(gpu);
  for (std::size_t i = 0; i < gemms.size(); ++i) {
    const Gemm& given = gemms[i];
    if (given.out.size() == 0) continue;
    if (const std::size_t taken = multiply_skinny(gpu, gemms.subspan(i))) {
      i += taken - 1;
    } else if (has_few_rows(given, gpu.compute_type())) {
      multiply_few_rows(gpu, given);
    } else if (!thin.add(given)) {
      const Gemm gemm = given.out.row_major() ? given : transposed(given);
      if (!multiply_halves(gpu, gemm, false) && !hopper.add(gemm)) {
        multiply_term_by_term(gpu, gemm);
      }
    }
  }
  thin.launch();
  hopper.launch();
}

}  // namespace graft::cuda
