#include "backend/cuda/hopper_gemms.h"

#include "backend/cuda/gemms.h"
#include "backend/cuda/tensor_maps.h"

namespace graft::cuda {
namespace {

bool fits(const Gemm& gemm) {
  const Matrix& out = gemm.out;
  // TMA writes 16 bytes at a time. In bf16 its addition would round a second time.
  return has_aligned_rows(out) && float_bytes(out.type, out.cols) % 16 == 0 &&
         (out.type == DType::F32 || !gemm.accumulate) &&
         std::ranges::all_of(
             gemm.terms(), [](const Term& term) { return term.a.cols > 0 && term.a.row_major(); });
}

// cuBLASLt has tiles of many sizes and splits long sums, but it takes one term and no bias of ours.
bool pays(const Gemm& gemm, Index multiprocessors) {
  constexpr Index kMaxQuickDepth = 4096;
  if (gemm.term_count == 0) return false;
  if (gemm.term_count == 1 && !gemm.bias) return false;
  Index depth = 0;
  for (const Term& term : gemm.terms()) depth += term.a.cols;
  const Index blocks =
      ceil_div(gemm.out.rows, HopperTile::kRows) * ceil_div(gemm.out.cols, HopperTile::kCols);
  return depth <= kMaxQuickDepth || 2 * blocks >= multiprocessors;
}

}  // namespace

/// The factor as lines that TMA reads: its rows, or its columns.
Matrix HopperGemms::readable(const Matrix& factor, bool by_rows) {
  const Matrix lines = by_rows ? factor : factor.transposed();
  if (lines.type == DType::BF16 && has_aligned_rows(lines)) return lines;
  const Matrix copy = gpu_.take(DType::BF16, lines.rows, lines.cols);
  if (is_quantized(lines.type) || !lines.row_major() || copy_count_ == std::ssize(copies_.pairs)) {
    gpu_.convert(lines, copy);
  } else {
    copies_.pairs[copy_count_++] = {lines, copy};
  }
  return copy;
}

/// Layers that read the same input share its rounding.
Fp8Factor HopperGemms::left_in_fp8(const Gemm& gemm) {
  const std::span<const Term> terms = gemm.terms();
  if (!terms[0].low_precision || std::ranges::any_of(terms.subspan(1), &Term::low_precision)) {
    return round_left_factors(gpu_, gemm);
  }
  if (plain_bytes(terms[0].a) != plain_bytes(last_input_)) {
    last_input_ = terms[0].a;
    last_input_in_fp8_ = round_left_factors(gpu_, gemm);
  }
  return last_input_in_fp8_;
}

bool HopperGemms::add(const Gemm& gemm) {
  if (!gpu_.on_hopper() || gpu_.compute_type() != DType::BF16 || !fits(gemm)) return false;
  const bool in_fp8 = takes_fp8(gemm);
  if (!in_fp8 && !pays(gemm, gpu_.multiprocessors())) return false;
  // The first term has the weight, which is the one not to copy.
  const bool by_rows = gemm.terms().front().b.row_major();
  if (by_rows != by_rows_ || in_fp8 != in_fp8_ || sum_count_ == std::ssize(job_.sums) ||
      term_count_ + gemm.term_count > std::ssize(job_.terms)) {
    launch();
  }
  by_rows_ = by_rows;
  in_fp8_ = in_fp8;
  const Matrix& out = gemm.out;
  HopperMatmul::Sum sum{
      .out = map_of(out, HopperTile::kOutLines),
      .bias = gemm.bias.floats(),
      .cols = static_cast<int>(out.cols),
      .down = static_cast<int>(ceil_div(out.rows, HopperMatmul::kCluster * HopperTile::kRows)),
      .across = static_cast<int>(ceil_div(out.cols, HopperTile::kCols)),
      .first_term = term_count_,
      .alpha = gemm.alpha,
      .is_f32 = out.type == DType::F32,
      .accumulate = gemm.accumulate};
  const auto add_term = [&](const Matrix& left, const Matrix& right) {
    job_.depths[term_count_] = static_cast<int>(left.cols);
    job_.terms[term_count_++] = {map_of(left, HopperTile::kRows),
                                 map_of(right, HopperTile::kRightLines)};
  };
  if (in_fp8) {
    const Fp8Factor left = left_in_fp8(gemm);
    const Fp8Factor right = round_right_factors(gpu_, gemm);
    add_term(left.lines, right.lines);
    sum.row_scales = left.scales;
    sum.col_scales = right.scales;
  }
  for (const Term& term : gemm.terms()) {
    if (!in_fp8 || !term.low_precision) add_term(readable(term.a, true), readable(term.b, by_rows));
  }
  sum.end_term = term_count_;
  job_.sums[sum_count_++] = sum;
  job_.tiles += sum.down * sum.across;
  return true;
}

void HopperGemms::launch() {
  if (sum_count_ == 0) return;
  Index copy_blocks = 0;
  for (const auto& pair : copies_.pairs) {
    copy_blocks = std::max(copy_blocks, over_runs(pair.to).blocks[0]);
  }
  gpu_.launch(kernel::round_factors, {{copy_blocks, copy_count_, 1}}, copies_);
  const Index clusters =
      std::min<Index>(job_.tiles, gpu_.multiprocessors() / HopperMatmul::kCluster);
  gpu_.launch(in_fp8_
                  ? (by_rows_ ? kernel::hopper_fp8_by_rows : kernel::hopper_fp8_by_columns)
                  : (by_rows_ ? kernel::hopper_matmul_by_rows : kernel::hopper_matmul_by_columns),
              {{clusters * HopperMatmul::kCluster, 1, 1},
               {HopperTile::kThreads, 1},
               kHopperSharedBytes,
               HopperMatmul::kCluster},
              job_);
  job_ = {};
  copies_ = {};
  sum_count_ = term_count_ = copy_count_ = 0;
}

}  // namespace graft::cuda
