// Linear layers on wgmma. Each cluster stays for many tiles.

#include "backend/cuda/kernels/hopper_tile.h"

namespace graft::cuda {
namespace {

using Job = HopperMatmul;
using Tile = HopperTile;

/// Calls `body(sum, first row, first column)` for each tile of this block.
template <class Body>
__device__ inline void for_own_tiles(const Job& job, const Body& body) {
  // The tiles that run together make about a square, which asks least of the L2 cache.
  constexpr int kBand = 8;
  const int clusters = static_cast<int>(gridDim.x) / Job::kCluster;
  const int place = static_cast<int>(blockIdx.x) % Job::kCluster;
  for (int tile = static_cast<int>(blockIdx.x) / Job::kCluster; tile < job.tiles;
       tile += clusters) {
    int index = 0;
    int number = tile;
    for (; number >= job.sums[index].down * job.sums[index].across; ++index) {
      number -= job.sums[index].down * job.sums[index].across;
    }
    const Job::Sum& sum = job.sums[index];
    const int top = number / (kBand * sum.across) * kBand;
    const int height = sum.down - top < kBand ? sum.down - top : kBand;
    number -= top * sum.across;
    body(sum, ((top + number % height) * Job::kCluster + place) * Tile::kRows,
         number / height * Tile::kCols);
  }
}

__device__ inline void add_scaled_term(TileSums<Job::kCluster>& sums, const Job::Sum& sum,
                                       int depth, int row, int col) {
  const float* down = sum.row_scales + row + warp() * 16 + lane() / 4;
  const float* across = sum.col_scales + col;
  const std::array row_scales{down[0], down[8]};
  prefetch(across + lane() * (Tile::kCols / kWarp));
  sums.add_fp8(depth);
  sums.change(
      [&](float& value, int half, int own) { value = value * row_scales[half] * across[own]; });
}

template <bool ByRows, bool Fp8>
__device__ inline void multiply(const Job& job) {
  const auto fetch = [&](TileFetcher<Job::kCluster>& fetcher) {
    for_own_tiles(job, [&](const Job::Sum& sum, int row, int col) {
      if constexpr (Fp8) {
        const auto& [a, b] = job.terms[sum.first_term];
        fetcher.fetch<false, kLineBytes>(a, b, job.depths[sum.first_term], row, col);
      }
      for (int term = sum.first_term + int{Fp8}; term < sum.end_term; ++term) {
        fetcher.fetch<ByRows>(job.terms[term].a, job.terms[term].b, job.depths[term], row, col);
      }
    });
  };
  run_tiles<Job::kCluster>(fetch, [&](TileSums<Job::kCluster>& sums) {
    for_own_tiles(job, [&](const Job::Sum& sum, int row, int col) {
      sums.start();
      if constexpr (Fp8) add_scaled_term(sums, sum, job.depths[sum.first_term], row, col);
      for (int term = sum.first_term + int{Fp8}; term < sum.end_term; ++term) {
        sums.add<ByRows>(job.depths[term]);
      }
      sums.finish(sum.alpha, sum.bias != nullptr ? sum.bias + col : nullptr, sum.cols - col);
      const auto send = [&](const std::byte* box, int first) {
        fence_for_async();
        __syncwarp();
        if (lane() == 0) store_box(box, sum.out, row + warp() * 16, col + first, sum.accumulate);
      };
      if (sum.is_f32) return sums.store<float>(send);
      sums.store<std::uint16_t>(send);
    });
  });
}

}  // namespace

// By how the right factors of bf16 lie in memory.
GRAFT_KERNEL_WITH(hopper_matmul_by_columns, Tile::kThreads, 1) { multiply<false, false>(job); }
GRAFT_KERNEL_WITH(hopper_matmul_by_rows, Tile::kThreads, 1) { multiply<true, false>(job); }
GRAFT_KERNEL_WITH(hopper_fp8_by_columns, Tile::kThreads, 1) { multiply<false, true>(job); }
GRAFT_KERNEL_WITH(hopper_fp8_by_rows, Tile::kThreads, 1) { multiply<true, true>(job); }

}  // namespace graft::cuda
