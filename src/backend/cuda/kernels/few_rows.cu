// GEMMs of decode without tensor cores: in f32, for layouts that skinny.cu does not take, and
// for mixed adapters. A team sums one column, whose weights follow one another in memory.

#include "backend/cuda/kernels/decoding.h"

namespace graft::cuda {
namespace {

/// Adds this thread's part of a[first + i] . b[.., col] to each sum.
template <std::size_t Rows>
__device__ inline void add_column(std::array<float, Rows>& sums, const Matrix& a, Index first,
                                  const Matrix& b, Index col) {
  for_team_columns(a.cols, kRun, [&](Index step) {
    Run weights = decode_run(b, step, col, a.cols - step);
    if (b.type != a.type) for_run([&](int i) { weights[i] = rounded_to(a.type, weights[i]); });
#pragma unroll
    for (int i = 0; i < int{Rows}; ++i) {
      if (first + i < a.rows)
        sums[i] = add_products(sums[i], row_of(a, first + i).run(step), weights);
    }
  });
}

using FewSums = std::array<float, kFewRows>;
static_assert(kFewRows == LowRankUpdate::kMaxRows);

/// Has one thread call `write(row, sum)` for the first `rows`.
template <class Write>
__device__ inline void write_sums(const FewSums& sums, Index rows, const Write& write) {
#pragma unroll
  for (int i = 0; i < kFewRows; ++i) {
    if (i >= rows) continue;
    const float sum = team_sum(sums[i]);
    if (thread() == 0) write(i, sum);
  }
}

}  // namespace

GRAFT_KERNEL_WITH(few_rows, kBlockThreads, 2) {
  const Index groups = ceil_div(job.out.rows, kFewRows);
  const Index col = team_item() / groups;
  const Index first = team_item() % groups * kFewRows;
  if (col >= job.out.cols) return;
  FewSums sums{};
  for (int i = 0; i < job.term_count; ++i) {
    add_column(sums, job.term_list[i].a, first, job.term_list[i].b, col);
  }
  write_sums(sums, job.out.rows - first, [&](int i, float sum) {
    store(job.out, first + i, col, fmaf(job.alpha, sum, job.bias ? load(job.bias, 0, col) : 0),
          job.accumulate);
  });
}

GRAFT_KERNEL_WITH(grouped_few_rows, kBlockThreads, 2) {
  const Index row = blockIdx.y;
  const Index col = team_item();
  if (col >= job.out.cols) return;
  const Index expert =
      last_at_most(std::ssize(job.starts) - 1, row, [&](Index i) { return job.starts[i]; });
  std::array<float, 1> sums{};
  for (int i = 0; i < job.term_count; ++i)
    add_column(sums, job.terms[i].a, row, job.terms[i].b[expert], col);
  const float sum = team_sum(sums[0]);
  if (thread() != 0) return;
  store(job.out, row, col, fmaf(job.alpha, sum, job.bias ? load(job.bias, expert, col) : 0));
}

// A team for each update and row of its A.
GRAFT_KERNEL_WITH(low_rank_down, kBlockThreads, 2) {
  const LowRankUpdate& update = job.updates[blockIdx.y];
  const Index inner = team_item();
  if (inner >= update.a.rows) return;
  FewSums sums{};
  add_column(sums, update.x, 0, update.a.transposed(), inner);
  write_sums(sums, update.x.rows, [&](int i, float sum) {
    store(job.inner, Index{blockIdx.y} * kFewRows + i, inner, sum);
  });
}

// A thread for each update and row of its B.
GRAFT_KERNEL(low_rank_up) {
  const LowRankUpdate& update = job.updates[blockIdx.y];
  const Index col = own_item();
  if (col >= update.y.cols) return;
  for (Index row = 0; row < update.x.rows; ++row) {
    const Row inner = group_of(job.inner, Index{blockIdx.y} * kFewRows + row, 0, update.a.rows);
    store(update.y, row, col, update.scale * dot(inner, row_of(update.b, col)), true);
  }
}

}  // namespace graft::cuda
