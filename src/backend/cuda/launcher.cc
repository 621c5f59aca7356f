#include "backend/cuda/launcher.h"

#include "backend/cuda/weight_strips.h"

namespace graft::cuda {
namespace {

bool can_dequantize(const Matrix& from, const Matrix& to) {
  return is_quantized(from.type) && has_strips(from.transposed()) && to.type == DType::BF16 &&
         has_aligned_rows(to);
}

}  // namespace

void Launcher::begin() {
  queue_->begin_operation();
  workspace_.rewind(0);
  if (workspace_.peak() <= capacity_) return;
  const Index bytes = workspace_.peak() + workspace_.peak() / 8;
  workspace_ = {};
  capacity_ = -1;
  workspace_ =
      Arena(queue_->allocate(bytes), bytes, [this](Index more) { return queue_->allocate(more); });
  capacity_ = bytes;
}

Matrix Launcher::take(DType type, Index rows, Index cols) {
  return workspace_.take(type, rows, round_up(cols, kRun)).col_range(0, cols);
}

std::span<const Span> Launcher::staged(std::span<const Span> spans) {
  pages_.clear();
  for (const Span& span : spans) pages_.insert(pages_.end(), span.pages.begin(), span.pages.end());
  Indices pages = staged(Indices(pages_));
  spans_.assign(spans.begin(), spans.end());
  for (Span& span : spans_) {
    span.pages = pages.first(span.pages.size());
    pages = pages.subspan(span.pages.size());
  }
  return queue_->stage(std::span<const Span>(spans_));
}

Matrix Launcher::staged(Matrix matrix) {
  if (matrix.scales != nullptr) matrix.scales = staged(std::span(matrix.scales, 1)).data();
  return matrix;
}

const Matrix* Launcher::staged_matrices(Index count, FunctionRef<Matrix(Index)> matrix_of) {
  matrices_.clear();
  scales_.clear();
  for (Index i = 0; i < count; ++i) {
    if (const Scales* own = matrices_.emplace_back(matrix_of(i)).scales) scales_.push_back(*own);
  }
  const Scales* next = staged(std::span<const Scales>(scales_)).data();
  for (Matrix& matrix : matrices_) {
    if (matrix.scales != nullptr) matrix.scales = next++;
  }
  return staged(std::span<const Matrix>(matrices_)).data();
}

void Launcher::convert(const Matrix& from, const Matrix& to) {
  if (!from.row_major() && !to.row_major()) return convert(from.transposed(), to.transposed());
  if (can_dequantize(from, to))
    return convert(
        1, [&](Index /*only*/) { return from; }, to);
  launch(copy_kernel(from), over_runs(to), {{.from = staged(from), .to = to}});
}

void Launcher::convert(Index count, FunctionRef<Matrix(Index)> from, const Matrix& to) {
  const Stacking job{{staged_matrices(count, from), static_cast<std::size_t>(count)}, to};
  const Index rows = to.rows / count;
  int warp_bytes = 0;
  for (Index i = 0; i < count; ++i) {
    const Matrix own = from(i);
    if (!can_dequantize(own, to))
      return launch(kernel::stack, over_runs(rows, to.cols).times(count), job);
    warp_bytes = std::max(warp_bytes, WeightStage::of(own.type).warp_bytes());
  }
  const Index strips = ceil_div(rows, SkinnyWork::kWarpColumns);
  launch(kernel::dequantize, over_strips(*this, strips, count, warp_bytes), job);
}

Index Launcher::rows_per_partial(Index rows) {
  constexpr Index kMinRows = 32;
  constexpr Index kMaxPartials = 256;
  return std::max(kMinRows, ceil_div(rows, kMaxPartials));
}

void Launcher::add_column_sums(const Matrix& from, const Matrix& times, const Matrix& sums) {
  if (from.size() == 0) return;
  const ArenaScope temporaries(workspace_);
  const Index each = rows_per_partial(from.rows);
  const Matrix partials = workspace_.take(DType::F32, ceil_div(from.rows, each), from.cols);
  launch(kernel::column_partials, over_values(partials), {from, times, each, partials});
  add_partials(
      {Matrix::dense(partials.data, DType::F32, partials.size() / sums.cols, sums.cols), sums});
}

void Launcher::add_partials(const PartialSums& sums) {
  launch(kernel::add_partials, over_teams(sums.sums.size(), sums.partials.rows), sums);
}

}  // namespace graft::cuda
