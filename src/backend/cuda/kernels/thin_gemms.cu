// GEMMs with few columns, which are LoRA's projections down and its gradients. They cost only
// the reading of the left factor, so a layer's all go in one launch, with their sums split until
// every multiprocessor reads.

#include "backend/cuda/kernels/panel.h"

namespace graft::cuda {
namespace {

using Job = ThinGemms;
using Wide = Panel<std::uint16_t, Job::kRows, Job::kSteps>;
using Narrow = Panel<std::uint16_t, Job::kMaxCols, Job::kSteps>;
using ThinSums = Strip<Job::kMaxCols>;

/// Calls `body(part)` for each eight columns that the GEMM has.
template <class Body>
__device__ inline void for_parts(int cols, const Body& body) {
#pragma unroll
  for (int part = 0; part < Job::kMaxCols / 8; ++part) {
    if (part * 8 < cols) body(part);
  }
}

__device__ inline void add_steps(ThinSums& sums, const Matrix& left, const Matrix& right,
                                 Index first, Index end) {
  const Wide wide(left, shared_memory());
  const Narrow narrow(right, shared_memory() + Wide::kBytes);
  for (Index start = first; start < end; start += Job::kSteps) {
    if (start > first) __syncthreads();
    wide.fetch(left, start);
    narrow.fetch(right, start);
    finish_copies();
    __syncthreads();
    const auto steps = static_cast<int>(imin(Job::kSteps, end - start));
#pragma unroll 2
    for (int step = 0; step < steps && warp() * 16 < left.rows; step += 16) {
      const Fragment a = wide.fragment(warp() * 16, step);
      for_parts(static_cast<int>(right.rows), [&](int part) {
        if (part % 2 != 0) return;
        const Fragment b = narrow.fragment(part * 8, step);
        multiply_add(sums[part], a, b[0], b[2]);
        multiply_add(sums[part | 1], a, b[1], b[3]);
      });
    }
  }
}

/// The last of a tile's warps to get here with these rows adds up all their sums, in their order,
/// and tells so.
__device__ inline bool join_splits(ThinSums& sums, const Job::Item& item, int tile, int split) {
  const auto cols = static_cast<int>(item.out.cols);
  const int parts = (cols + 7) / 8;
  auto* partials = reinterpret_cast<float4*>(item.partials) +
                   Index{tile} * item.splits * parts * kBlockThreads + thread();
  for_parts(cols, [&](int part) {
    partials[(split * parts + part) * kBlockThreads] = std::bit_cast<float4>(sums[part]);
  });
  __threadfence();
  __syncwarp();
  unsigned* count = item.counts + tile * (kBlockThreads / kWarp) + warp();
  // It comes back to zero by itself.
  const auto last = static_cast<unsigned>(item.splits - 1);
  if (!__any_sync(kAllLanes, lane() == 0 && atomicInc(count, last) == last)) return false;
  __threadfence();
  for_parts(cols, [&](int part) {
    sums[part] = {};
#pragma unroll 4
    for (int other = 0; other < item.splits; ++other) {
      const float4 more = __ldcg(partials + (other * parts + part) * kBlockThreads);
      sums[part] = {sums[part][0] + more.x, sums[part][1] + more.y, sums[part][2] + more.z,
                    sums[part][3] + more.w};
    }
  });
  return true;
}

}  // namespace

GRAFT_KERNEL_WITH(thin_gemms, kBlockThreads, 3) {
  int index = 0;
  auto number = static_cast<int>(blockIdx.x);
  for (; number >= job.items[index].blocks; ++index) number -= job.items[index].blocks;
  const Job::Item& item = job.items[index];
  const int tile = number / item.splits;
  const int split = number % item.splits;
  const Index top = Index{tile} * Job::kRows;
  const Matrix left = item.a.row_range(top, imin(Job::kRows, item.a.rows - top));
  ThinSums sums{};
  add_steps(sums, left, item.b.transposed(), Index{split} * item.steps_each,
            imin(left.cols, Index{split + 1} * item.steps_each));
  if (item.splits > 1 && !join_splits(sums, item, tile, split)) return;
  for_parts(static_cast<int>(item.out.cols), [&](int part) {
    const auto row = [&](int i) { return top + warp() * 16 + lane() / 4 + i / 2 * 8; };
    const auto inside = [&](int i) {
      return row(i) < item.out.rows && strip_col(part, i) < item.out.cols;
    };
    // All reads come first, so that they wait together.
    Sums old{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (item.accumulate && inside(i)) old[i] = *floats(item.out, row(i), strip_col(part, i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (inside(i))
        store(item.out, row(i), strip_col(part, i), fmaf(item.alpha, sums[part][i], old[i]));
    }
  });
}

GRAFT_KERNEL(round_factors) {
  const auto& [from, to] = job.pairs[blockIdx.y];
  const Place place = own_place(to.rows, to.cols, kRun);
  if (place.inside)
    row_of(to, place.row).set_run(place.col, row_of(from, place.row).run(place.col));
}

}  // namespace graft::cuda
