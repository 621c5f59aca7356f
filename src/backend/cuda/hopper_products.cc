#include "backend/cuda/hopper_products.h"

#include "backend/cuda/products.h"

namespace graft::cuda {
namespace {

using Job = HopperMatmul;

/// `lines` has aligned rows.
TensorMap map_of(const Matrix& lines, int box_lines) {
  const auto wide = [](Index value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(lines.cols), wide(lines.rows)};
  const cuuint64_t stride = wide(float_bytes(lines.type, lines.row_stride));
  const std::array box{static_cast<cuuint32_t>(kLineBytes / float_bytes(lines.type, 1)),
                       static_cast<cuuint32_t>(box_lines)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
            &map,
            lines.type == DType::F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                     : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2, lines.data, sizes.data(), &stride, box.data(), steps.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix");
  return std::bit_cast<TensorMap>(map);
}

bool fits(const Product& product) {
  const Matrix& out = product.out;
  // TMA writes 16 bytes at a time. In bf16 its addition would round a second time.
  return has_aligned_rows(out) && float_bytes(out.type, out.cols) % 16 == 0 &&
         (out.type == DType::F32 || !product.accumulate) &&
         std::ranges::all_of(product.terms(), [](const Term& term) {
           return term.a.cols > 0 && term.a.row_major();
         });
}

// cuBLASLt has tiles of many sizes and splits long sums, but it takes one term and no bias of ours.
bool pays(const Product& product, Index multiprocessors) {
  constexpr Index kMaxQuickDepth = 4096;
  if (product.term_count == 0) return false;
  if (product.term_count == 1 && !product.bias) return false;
  Index depth = 0;
  for (const Term& term : product.terms()) depth += term.a.cols;
  const Index blocks =
      ceil_div(product.out.rows, Job::kRows) * ceil_div(product.out.cols, Job::kCols);
  return depth <= kMaxQuickDepth || 2 * blocks >= multiprocessors;
}

}  // namespace

/// The factor as lines that TMA reads: its rows, or its columns.
Matrix HopperProducts::readable(const Matrix& factor, bool by_rows) {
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

bool HopperProducts::add(const Product& product) {
  if (!gpu_.on_hopper() || gpu_.compute_type() != DType::BF16 || !fits(product) ||
      !pays(product, gpu_.multiprocessors())) {
    return false;
  }
  // The first term has the weight, which is the one not to copy.
  const bool by_rows = product.terms().front().b.row_major();
  if (by_rows != by_rows_ || sum_count_ == std::ssize(job_.sums) ||
      term_count_ + product.term_count > std::ssize(job_.terms)) {
    launch();
  }
  by_rows_ = by_rows;
  const Matrix& out = product.out;
  const Job::Sum sum{.out = map_of(out, Job::kOutLines),
                     .bias = product.bias.floats(),
                     .cols = static_cast<int>(out.cols),
                     .down = static_cast<int>(ceil_div(out.rows, Job::kCluster * Job::kRows)),
                     .across = static_cast<int>(ceil_div(out.cols, Job::kCols)),
                     .first_term = term_count_,
                     .end_term = term_count_ + product.term_count,
                     .alpha = product.alpha,
                     .is_f32 = out.type == DType::F32,
                     .accumulate = product.accumulate};
  for (const Term& term : product.terms()) {
    job_.depths[term_count_] = static_cast<int>(term.a.cols);
    job_.terms[term_count_++] = {map_of(readable(term.a, true), Job::kRows),
                                 map_of(readable(term.b, by_rows), Job::kRightLines)};
  }
  job_.sums[sum_count_++] = sum;
  job_.tiles += sum.down * sum.across;
  return true;
}

void HopperProducts::launch() {
  if (sum_count_ == 0) return;
  Index copy_blocks = 0;
  for (const auto& pair : copies_.pairs) {
    copy_blocks = std::max(copy_blocks, over_runs(pair.to).blocks[0]);
  }
  gpu_.launch(kernel::round_factors, {{copy_blocks, copy_count_, 1}}, copies_);
  const Index clusters = std::min<Index>(job_.tiles, gpu_.multiprocessors() / Job::kCluster);
  gpu_.launch(
      by_rows_ ? kernel::hopper_matmul_by_rows : kernel::hopper_matmul_by_columns,
      {{clusters * Job::kCluster, 1, 1}, {Job::kThreads, 1}, kHopperSharedBytes, Job::kCluster},
      job_);
  job_ = {};
  copies_ = {};
  sum_count_ = term_count_ = copy_count_ = 0;
}

}  // namespace graft::cuda
