// Long sums take two launches, and no atomics, so that their order is always the same.

#include "backend/cuda/kernels/values.h"

namespace graft::cuda {
namespace {

__device__ inline float column_sum(const Matrix& m, Index first, Index end, Index col) {
  float sum = 0;
  for (Index row = first; row < end; ++row) sum += load(m, row, col);
  return sum;
}

}  // namespace

GRAFT_KERNEL(column_partials) {
  const Place place = own_place(job.partials.rows, job.partials.cols);
  if (!place.inside) return;
  const Index first = place.row * job.rows_each;
  float sum = 0;
  for (Index row = first; row < imin(first + job.rows_each, job.from.rows); ++row) {
    sum =
        fmaf(load(job.from, row, place.col), job.times ? load(job.times, row, place.col) : 1, sum);
  }
  store(job.partials, place.row, place.col, sum);
}

// A team for each sum.
GRAFT_KERNEL(add_partials) {
  const Index item = team_item();
  if (item >= job.sums.size()) return;
  float sum = 0;
  for_team_columns(job.partials.rows, 1, [&](Index row) { sum += load(job.partials, row, item); });
  sum = team_sum(sum);
  if (thread() == 0)
    store(job.sums, item / job.sums.cols, item % job.sums.cols, sum, job.accumulate);
}

GRAFT_KERNEL(square_partials) {
  const Row values = row_of(job.values, 0);
  const Index stride = Index{gridDim.x} * blockDim.x * kRun;
  double sum = 0;
  for (Index col = own_item() * kRun; col < values.count; col += stride) {
    const Run run = values.run(col);
    sum += add_products(0, run, run);
  }
  const float total = team_sum(static_cast<float>(sum));
  if (thread() == 0) store(job.partials, blockIdx.x, 0, total);
}

GRAFT_KERNEL(span_sums) {
  const Place place = own_place(job.sums.rows, job.sums.cols);
  if (!place.inside) return;
  const Span& span = job.spans[place.row];
  store(job.sums, place.row, place.col,
        column_sum(job.from, span.begin, span.begin + span.length, place.col), true);
}

GRAFT_KERNEL(grouped_sums) {
  const Place place = own_place(job.sums.rows, job.sums.cols);
  if (!place.inside) return;
  store(job.sums, place.row, place.col,
        column_sum(job.from, job.starts[place.row], job.starts[place.row + 1], place.col), true);
}

}  // namespace graft::cuda
