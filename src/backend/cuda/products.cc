// Chooses a kernel for each product. Where none of ours takes it whole, its long sums go to
// cuBLASLt, and its short ones to our tiles, which also add the bias and round the whole once.

#include "backend/cuda/products.h"

#include "backend/cuda/hopper_products.h"
#include "backend/cuda/skinny_products.h"
#include "backend/cuda/thin_products.h"
#include "base/range.h"

namespace graft::cuda {
namespace {

// cuBLASLt is better from a few rows on, unless the weights must first be decoded for it.
bool has_few_rows(const Product& product, DType compute) {
  const auto is_plain = [=](const Term& term) { return !is_long(term) || term.b.type == compute; };
  const Index most = std::ranges::all_of(product.terms(), is_plain) ? kFewRows : 4 * kFewRows;
  return product.out.rows <= most && std::ranges::all_of(product.terms(), [=](const Term& term) {
           return term.a.type == compute && term.a.row_major() && has_whole_columns(term.b);
         });
}

Product with_scales_staged(Launcher& gpu, Product product) {
  for (Term& term : std::span(product.term_list).first(product.term_count)) {
    term.a = gpu.staged(term.a);
    term.b = gpu.staged(term.b);
  }
  return product;
}

Matrix in_compute_type(Launcher& gpu, const Matrix& factor) {
  if (factor.type == gpu.compute_type()) return factor;
  if (!factor.row_major()) return in_compute_type(gpu, factor.transposed()).transposed();
  const Matrix copy = gpu.take(gpu.compute_type(), factor.rows, factor.cols);
  gpu.convert(factor, copy);
  return copy;
}

void multiply_in_tiles(Launcher& gpu, Product product, const Matrix& addend = {}) {
  const ArenaScope temporaries(gpu.workspace());
  for (Term& term : std::span(product.term_list).first(product.term_count)) {
    for (Matrix* factor : {&term.a, &term.b}) {
      if (is_quantized(factor->type)) *factor = in_compute_type(gpu, *factor);
    }
  }
  gpu.launch(gpu.compute_type() == DType::BF16 ? kernel::tiles_bf16 : kernel::tiles_f32,
             over_tiles(ceil_div(product.out.rows, kTile), product.out.cols), {product, addend});
}

void add_long_term(Launcher& gpu, const Term& term, const Matrix& out, float alpha,
                   bool accumulate) {
  const ArenaScope temporaries(gpu.workspace());
  const Gemm gemm{in_compute_type(gpu, term.a), in_compute_type(gpu, term.b), out, alpha,
                  accumulate};
  if (gpu.queue().multiply(gemm)) return;
  multiply_in_tiles(
      gpu, Product{.out = out, .alpha = alpha, .accumulate = accumulate}.add(gemm.a, gemm.b));
}

/// Whether the long terms can add up in the output itself with no rounding in between.
bool sums_in_place(const Product& product) {
  return product.out.type == DType::F32 || (product.term_count == 1 && !product.bias);
}

Product part_of(Product product, Range rows, Range cols) {
  product.out = product.out.block(rows.first, rows.count, cols.first, cols.count);
  product.bias = product.bias.col_range(cols.first, cols.count);
  for (Term& term : std::span(product.term_list).first(product.term_count)) {
    term.a = term.a.row_range(rows.first, rows.count);
    term.b = term.b.col_range(cols.first, cols.count);
  }
  return product;
}

/// Halves a product whose temporaries would be too large, and tells whether it did.
bool multiply_halves(Launcher& gpu, const Product& product, bool keeps_sums) {
  const Index most_values = gpu.most_temporary_values();
  const Index m = product.out.rows;
  const Index n = product.out.cols;
  const auto is_huge = [&](Matrix Term::*factor) {
    return std::ranges::any_of(product.terms(), [&](const Term& term) {
      return (term.*factor).type != gpu.compute_type() && (term.*factor).size() > most_values;
    });
  };
  const bool sums_are_huge = keeps_sums && !sums_in_place(product) && m * n > most_values;
  const bool cuts_cols = n > kTile && (is_huge(&Term::b) || (sums_are_huge && n >= m));
  const bool cuts_rows = m > kTile && (is_huge(&Term::a) || sums_are_huge);
  if (!cuts_cols && !cuts_rows) return false;
  const Index all = cuts_cols ? n : m;
  const Index half = round_up(all / 2, kTile);
  for (const Range part : {Range{0, half}, Range{half, all - half}}) {
    const Product own = cuts_cols ? part_of(product, {0, m}, part) : part_of(product, part, {0, n});
    multiply(gpu, {&own, 1});
  }
  return true;
}

void multiply_few_rows(Launcher& gpu, const Product& product) {
  const Matrix& out = product.out;
  const Index longest =
      std::ranges::max(product.terms(), {}, [](const Term& term) { return term.a.cols; }).a.cols;
  gpu.launch(kernel::few_rows, over_teams(out.cols * ceil_div(out.rows, kFewRows), longest),
             with_scales_staged(gpu, product));
}

/// A layer whose f32 sums would not stay in the cache. Its update is written first, and cuBLASLt
/// adds to that: 6 bytes of traffic for each value, where the sums would take 10.
bool starts_with_update(const Product& product) {
  const std::span<const Term> terms = product.terms();
  return product.out.type == DType::BF16 && product.out.size() >= Product::kLargeOutput &&
         terms.size() == 2 && is_long(terms[0]) && !is_long(terms[1]) && !product.bias &&
         !product.accumulate;
}

void multiply_term_by_term(Launcher& gpu, const Product& product) {
  const Matrix& out = product.out;
  if (std::ranges::none_of(product.terms(), is_long)) return multiply_in_tiles(gpu, product);
  if (starts_with_update(product)) {
    const Term& update = product.terms().back();
    multiply_in_tiles(gpu, Product{.out = out, .alpha = product.alpha}.add(update.a, update.b));
    return add_long_term(gpu, product.terms().front(), out, product.alpha, true);
  }
  if (multiply_halves(gpu, product, true)) return;

  const ArenaScope temporaries(gpu.workspace());
  const bool in_place = sums_in_place(product);
  const Matrix sums = in_place ? out : gpu.take(DType::F32, out.rows, out.cols);
  Product rest{.out = out,
               .alpha = product.alpha,
               .bias = product.bias,
               .accumulate = in_place || product.accumulate};
  bool has_sums = in_place && product.accumulate;
  for (const Term& term : product.terms()) {
    if (is_long(term)) {
      add_long_term(gpu, term, sums, product.alpha, std::exchange(has_sums, true));
    } else {
      rest.add(term.a, term.b);
    }
  }
  if (!in_place || rest.term_count > 0 || rest.bias)
    multiply_in_tiles(gpu, rest, in_place ? Matrix{} : sums);
}

}  // namespace

Product transposed(Product product) {
  product.out = product.out.transposed();
  for (Term& term : std::span(product.term_list).first(product.term_count)) {
    term = {term.b.transposed(), term.a.transposed()};
  }
  return product;
}

void multiply(Launcher& gpu, std::span<const Product> products) {
  const ArenaScope temporaries(gpu.workspace());
  ThinProductBatch thin(gpu);
  HopperProducts hopper(gpu);
  for (std::size_t i = 0; i < products.size(); ++i) {
    const Product& given = products[i];
    if (given.out.size() == 0) continue;
    if (const std::size_t taken = multiply_skinny(gpu, products.subspan(i))) {
      i += taken - 1;
    } else if (has_few_rows(given, gpu.compute_type())) {
      multiply_few_rows(gpu, given);
    } else if (!thin.add(given)) {
      const Product product = given.out.row_major() ? given : transposed(given);
      if (!multiply_halves(gpu, product, false) && !hopper.add(product)) {
        multiply_term_by_term(gpu, product);
      }
    }
  }
  thin.launch();
  hopper.launch();
}

}  // namespace graft::cuda
