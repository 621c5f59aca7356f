// Matmuls on wgmma. A LoRA update is a few more steps of its layer's sum, so it costs no traffic of
// its own. Each cluster stays for many tiles: one thread fetches ahead with TMA, while two
// warpgroups multiply and store.

#include "backend/cuda/kernels/hopper.h"
#include "backend/cuda/kernels/threads.h"

namespace graft::cuda {
namespace {

using Job = HopperMatmul;

constexpr int kStages = 4;
constexpr int kWarps = 8;
constexpr int kLeftBytes = Job::kRows * kLineBytes;
constexpr int kRightBoxBytes = Job::kRightLines * kLineBytes;
constexpr int kRightBoxes = Job::kCols / Job::kRightLines;

struct Room {
  struct Stage {
    std::array<std::byte, kLeftBytes> a;
    std::array<std::array<std::byte, kRightBoxBytes>, kRightBoxes> b;
  };
  using OutBox = std::array<std::byte, Job::kOutLines * kLineBytes>;

  std::array<Stage, kStages> stages;
  std::array<std::array<OutBox, 2>, kWarps> out;
  Ring<kStages> ring;
};
static_assert(sizeof(Room) <= kHopperSharedBytes);

__device__ inline Room& room() { return *reinterpret_cast<Room*>(shared_memory()); }
__device__ inline int place_in_cluster() { return static_cast<int>(blockIdx.x) % Job::kCluster; }

/// Calls `body(sum, first row, first column)` for each tile of this block.
template <class Body>
__device__ inline void for_own_tiles(const Job& job, const Body& body) {
  // The tiles that run together make about a square, which asks least of the L2 cache.
  constexpr int kBand = 8;
  const int clusters = static_cast<int>(gridDim.x) / Job::kCluster;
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
    body(sum, ((top + number % height) * Job::kCluster + place_in_cluster()) * Job::kRows,
         number / height * Job::kCols);
  }
}

template <bool ByRows>
__device__ inline void fetch_tiles(const Job& job) {
  constexpr int kOwnBoxes = kRightBoxes / Job::kCluster;
  unsigned turn = 0;
  for_own_tiles(job, [&](const Job::Sum& sum, int row, int col) {
    for (int term = sum.first_term; term < sum.end_term; ++term) {
      for (int step = 0; step < job.depths[term]; step += kLineValues, ++turn) {
        Room::Stage& stage = room().stages[turn % kStages];
        Barrier* filled = room().ring.filled_at(turn);
        room().ring.wait_until_free(turn);
        arrive_expecting(filled, sizeof stage);
        load_box(&stage.a, job.terms[term].a, row, step, filled);
#pragma unroll
        for (int i = 0; i < kOwnBoxes; ++i) {
          const int box = place_in_cluster() * kOwnBoxes + i;
          const int first = col + box * Job::kRightLines;
          load_box_for_pair(&stage.b[box], job.terms[term].b, ByRows ? step : first,
                            ByRows ? first : step, filled);
        }
      }
    }
  });
}

using TileSums = Strip<Job::kCols>;

/// A warp's rows leave through its two boxes in turn.
template <class Element>
__device__ inline void store_tile(const TileSums& sums, const Job::Sum& sum, int row, int col) {
  constexpr int kBoxCols = kLineBytes / sizeof(Element);
#pragma unroll
  for (int number = 0; number < Job::kCols / kBoxCols; ++number) {
    std::byte* box = room().out[warp()][number % 2].data();
    if (lane() == 0) finish_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxCols / 4; ++i) {
      const Sums& four = sums[number * kBoxCols / 8 + i / 2];
      const int offset = (i / 2 * 8 + lane() % 4 * 2) * int{sizeof(Element)};
      std::byte* to = box + (lane() / 4 + i % 2 * 8) * kLineBytes + (offset ^ (lane() / 4 * 16));
      if constexpr (sizeof(Element) == 2) {
        *reinterpret_cast<std::uint32_t*>(to) = pack_bf16(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      } else {
        *reinterpret_cast<float2*>(to) = {four[i % 2 * 2], four[i % 2 * 2 + 1]};
      }
    }
    fence_for_async();
    __syncwarp();
    if (lane() == 0) {
      store_box(box, sum.out, row + warp() * 16, col + number * kBoxCols, sum.accumulate);
    }
  }
}

__device__ inline void finish_tile(TileSums& sums, const Job::Sum& sum, int row, int col) {
  if (sum.alpha != 1) for_strip<Job::kCols>([&](int part, int i) { sums[part][i] *= sum.alpha; });
  if (sum.bias != nullptr) {
    for_strip<Job::kCols>([&](int part, int i) {
      const int own = col + strip_col(part, i);
      if (own < sum.cols) sums[part][i] += sum.bias[own];
    });
  }
  if (sum.is_f32) return store_tile<float>(sums, sum, row, col);
  store_tile<std::uint16_t>(sums, sum, row, col);
}

template <bool ByRows>
__device__ inline void multiply_tiles(const Job& job) {
  const auto free_stage = [](unsigned turn) {
    if (lane() < Job::kCluster) arrive_in_block(room().ring.freed_at(turn), lane());
  };
  unsigned turn = 0;
  TileSums sums{};
  for_own_tiles(job, [&](const Job::Sum& sum, int row, int col) {
    bool adds = false;
    const auto add_stage = [&]<int Steps>() {
      const Room::Stage& stage = room().stages[turn % kStages];
      const SharedFactor a = shared_factor(&stage.a[warp() / 4 * kLeftBytes / 2], 0);
      const SharedFactor b = shared_factor(&stage.b, kRightBoxBytes);
      room().ring.wait_until_filled(turn);
      begin_matmuls();
#pragma unroll
      for (int step = 0; step < Steps; step += 16) {
        start_matmul<ByRows>(sums, a + step * 2, b + step * (ByRows ? kLineBytes : 2),
                             adds || step > 0);
      }
      commit_matmuls();
      finish_matmuls<1>();
      if (adds) free_stage(turn - 1);
      adds = true;
      ++turn;
    };
    pin(sums);
    for (int term = sum.first_term; term < sum.end_term; ++term) {
      int left = job.depths[term];
      for (; left > 16; left -= kLineValues) add_stage.template operator()<kLineValues>();
      if (left > 0) add_stage.template operator()<16>();
    }
    finish_matmuls<0>();
    pin(sums);
    free_stage(turn - 1);
    finish_tile(sums, sum, row, col);
  });
  if (lane() == 0) finish_stores<0>();
}

template <bool ByRows>
__device__ inline void multiply(const Job& job) {
  if (thread() == 0) room().ring.make(1, kWarps * Job::kCluster);
  sync_cluster();
  if (warp() < kWarps) {
    multiply_tiles<ByRows>(job);
  } else if (lane() == 0) {
    fetch_tiles<ByRows>(job);
  }
  // The other block still arrives at this one's barriers.
  sync_cluster();
}

}  // namespace

// By how the right factors lie in memory.
GRAFT_KERNEL_WITH(hopper_matmul_by_columns, Job::kThreads, 1) { multiply<false>(job); }
GRAFT_KERNEL_WITH(hopper_matmul_by_rows, Job::kThreads, 1) { multiply<true>(job); }

}  // namespace graft::cuda
