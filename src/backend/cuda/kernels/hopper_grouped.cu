// Experts' layers on wgmma. Each block stays for many tiles, and finds them from the experts'
// loads.

#include "backend/cuda/kernels/hopper_tile.h"
#include "backend/cuda/kernels/values.h"

namespace graft::cuda {
namespace {

using Job = HopperGrouped;
using Tile = HopperTile;

/// Calls `body(expert, first row, its expert's end, first column)` for each tile of this block.
/// Neighbours share an expert, so the L2 cache serves them both factors.
template <class Body>
__device__ inline void for_own_tiles(const Job& job, const Body& body) {
  const auto experts = static_cast<int>(job.starts.size()) - 1;
  const auto across = static_cast<int>(ceil_div(job.out.cols, Tile::kCols));
  // Unlike first_tile's, these numbers leave none over, which would keep some blocks idle.
  int expert = -1;
  int first = 0;
  int end = 0;
  int tiles = 0;
  for (auto number = static_cast<int>(blockIdx.x);; number += static_cast<int>(gridDim.x)) {
    while (number >= tiles) {
      if (++expert == experts) return;
      number -= tiles;
      first = job.starts[expert];
      end = job.starts[expert + 1];
      tiles = (end - first + Tile::kRows - 1) / Tile::kRows * across;
    }
    body(expert, first + number / across * Tile::kRows, end, number % across * Tile::kCols);
  }
}

/// TMA cannot stop at an expert's last row, so the lanes store a box themselves.
__device__ inline void send_rows(const std::byte* box, const Matrix& out, int row, int end,
                                 int col) {
  constexpr int kAcross = kLineBytes / sizeof(uint4);
  __syncwarp();
  col += lane() % kAcross * kRun;
  if (col >= out.cols) return;
#pragma unroll
  for (int top = 0; top < Tile::kOutLines; top += kWarp / kAcross) {
    const int line = top + lane() / kAcross;
    if (row + line >= end) continue;
    auto* to = reinterpret_cast<std::uint16_t*>(out.data) + (row + line) * out.row_stride + col;
    *reinterpret_cast<uint4*>(to) =
        reinterpret_cast<const uint4*>(box)[line * kAcross + (lane() ^ line) % kAcross];
  }
}

template <bool ByRows>
__device__ inline void multiply(const Job& job) {
  const auto fetch = [&](TileFetcher<1>& fetcher) {
    for_own_tiles(job, [&](int expert, int row, int /*end*/, int col) {
      for (int i = 0; i < job.term_count; ++i) {
        const Job::Factors& term = job.terms[i];
        acquire_map(term.b[expert]);
        fetcher.fetch<ByRows>(term.a, term.b[expert], term.depth, row, col);
      }
    });
  };
  run_tiles<1>(fetch, [&](TileSums<1>& sums) {
    for_own_tiles(job, [&](int expert, int row, int end, int col) {
      sums.start();
      for (int i = 0; i < job.term_count; ++i) sums.add<ByRows>(job.terms[i].depth);
      sums.finish(job.alpha, job.bias ? floats(job.bias, expert, col) : nullptr,
                  static_cast<int>(job.out.cols) - col);
      sums.store<std::uint16_t>([&](const std::byte* box, int first) {
        send_rows(box, job.out, row + warp() * 16, end, col + first);
      });
    });
  });
}

}  // namespace

GRAFT_KERNEL_WITH(hopper_grouped_by_columns, Tile::kThreads, 1) { multiply<false>(job); }
GRAFT_KERNEL_WITH(hopper_grouped_by_rows, Tile::kThreads, 1) { multiply<true>(job); }

}  // namespace graft::cuda
