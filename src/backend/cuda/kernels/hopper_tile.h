#pragma once

// A block's tile of a matmul on wgmma. One thread fetches ahead with TMA, while two warpgroups
// multiply and store. A LoRA update is a few more steps of its layer's sum, so it costs no traffic
// of its own.

#include "backend/cuda/kernels/hopper.h"
#include "backend/cuda/kernels/threads.h"

namespace graft::cuda {

inline constexpr int kTileStages = 4;
/// Those that multiply.
inline constexpr int kTileWarps = 8;
inline constexpr int kRightBoxes = HopperTile::kCols / HopperTile::kRightLines;

struct TileRoom {
  struct Stage {
    std::array<std::byte, HopperTile::kRows * kLineBytes> a;
    std::array<std::array<std::byte, HopperTile::kRightLines * kLineBytes>, kRightBoxes> b;
  };
  using OutBox = std::array<std::byte, HopperTile::kOutLines * kLineBytes>;

  std::array<Stage, kTileStages> stages;
  std::array<std::array<OutBox, 2>, kTileWarps> out;
  Ring<kTileStages> ring;
};
static_assert(sizeof(TileRoom) <= kHopperSharedBytes);

__device__ inline TileRoom& tile_room() { return *reinterpret_cast<TileRoom*>(shared_memory()); }

/// The fetching thread's side. The blocks of a cluster each fetch a part of the right factor.
template <int Cluster>
class TileFetcher {
 public:
  template <bool ByRows, int LineValues = kLineValues>
  __device__ void fetch(const TensorMap& a, const TensorMap& b, int depth, int row, int col) {
    constexpr int kOwnBoxes = kRightBoxes / Cluster;
    for (int step = 0; step < depth; step += LineValues, ++turn_) {
      TileRoom::Stage& stage = tile_room().stages[turn_ % kTileStages];
      Barrier* filled = tile_room().ring.filled_at(turn_);
      tile_room().ring.wait_until_free(turn_);
      arrive_expecting(filled, sizeof stage);
      load_box(&stage.a, a, row, step, filled);
#pragma unroll
      for (int i = 0; i < kOwnBoxes; ++i) {
        const int box = static_cast<int>(blockIdx.x) % Cluster * kOwnBoxes + i;
        const int first = col + box * HopperTile::kRightLines;
        if constexpr (Cluster == 1) {
          load_box(&stage.b[box], b, ByRows ? step : first, ByRows ? first : step, filled);
        } else {
          load_box_for_pair(&stage.b[box], b, ByRows ? step : first, ByRows ? first : step, filled);
        }
      }
    }
  }

 private:
  unsigned turn_ = 0;
};

/// The side of the warps that multiply. They take the terms in the fetcher's order.
template <int Cluster>
class TileSums {
 public:
  static constexpr int kCols = HopperTile::kCols;

  __device__ void start() {
    adds_ = false;
    pin(sums_);
  }

  template <bool ByRows>
  __device__ void add(int depth) {
    const auto start_step = [&](SharedFactor a, SharedFactor b, int step, bool adds) {
      start_matmul<ByRows>(sums_, a + step * kStepBytes,
                           b + step * (ByRows ? 16 * kLineBytes : kStepBytes), adds);
    };
    for (; depth > 16; depth -= kLineValues) add_stage<kLineBytes / kStepBytes>(start_step);
    if (depth > 0) add_stage<1>(start_step);
  }

  __device__ void add_fp8(int depth) {
    for (; depth > 0; depth -= kLineBytes) {
      add_stage<kLineBytes / kStepBytes>([&](SharedFactor a, SharedFactor b, int step, bool adds) {
        start_fp8_matmul(sums_, a + step * kStepBytes, b + step * kStepBytes, adds);
      });
    }
  }

  /// Waits for the terms so far, and has `change(sum, its row's half, its column)` see each sum.
  template <class Change>
  __device__ void change(const Change& change) {
    finish_matmuls<0>();
    pin(sums_);
    for_strip<kCols>([&](int part, int i) { change(sums_[part][i], i / 2, strip_col(part, i)); });
    pin(sums_);
  }

  /// sums = alpha * sums + bias, of which `cols` values are left from the tile's first column on.
  __device__ void finish(float alpha, const float* bias, int cols) {
    finish_matmuls<0>();
    pin(sums_);
    free_stage(turn_ - 1);
    if (alpha != 1) for_strip<kCols>([&](int part, int i) { sums_[part][i] *= alpha; });
    if (bias == nullptr) return;
    for_strip<kCols>([&](int part, int i) {
      if (strip_col(part, i) < cols) sums_[part][i] += bias[strip_col(part, i)];
    });
  }

  /// A warp's rows leave through its two boxes in turn: `send(box, its first column)`.
  template <class Element, class Send>
  __device__ void store(const Send& send) const {
    constexpr int kBoxCols = kLineBytes / sizeof(Element);
#pragma unroll
    for (int number = 0; number < kCols / kBoxCols; ++number) {
      std::byte* box = tile_room().out[warp()][number % 2].data();
      if (lane() == 0) finish_stores<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxCols / 4; ++i) {
        const Sums& four = sums_[number * kBoxCols / 8 + i / 2];
        const int offset = (i / 2 * 8 + lane() % 4 * 2) * int{sizeof(Element)};
        std::byte* to = box + (lane() / 4 + i % 2 * 8) * kLineBytes + (offset ^ (lane() / 4 * 16));
        if constexpr (sizeof(Element) == 2) {
          *reinterpret_cast<std::uint32_t*>(to) = pack_bf16(four[i % 2 * 2], four[i % 2 * 2 + 1]);
        } else {
          *reinterpret_cast<float2*>(to) = {four[i % 2 * 2], four[i % 2 * 2 + 1]};
        }
      }
      send(box, number * kBoxCols);
    }
  }

 private:
  /// What one instruction takes of a line.
  static constexpr int kStepBytes = 32;

  static __device__ void free_stage(unsigned turn) {
    if (lane() < Cluster) arrive_in_block(tile_room().ring.freed_at(turn), lane());
  }

  template <int Steps, class StartStep>
  __device__ void add_stage(const StartStep& start_step) {
    const TileRoom::Stage& stage = tile_room().stages[turn_ % kTileStages];
    const SharedFactor a = shared_factor(&stage.a[warp() / 4 * sizeof stage.a / 2], 0);
    const SharedFactor b = shared_factor(&stage.b, sizeof stage.b[0]);
    tile_room().ring.wait_until_filled(turn_);
    begin_matmuls();
#pragma unroll
    for (int step = 0; step < Steps; ++step) start_step(a, b, step, adds_ || step > 0);
    commit_matmuls();
    finish_matmuls<1>();
    if (adds_) free_stage(turn_ - 1);
    adds_ = true;
    ++turn_;
  }

  Strip<kCols> sums_{};
  unsigned turn_ = 0;
  bool adds_ = false;
};

/// Has one thread call `fetch(a TileFetcher)`, and the warps before it `multiply(their TileSums)`.
template <int Cluster, class Fetch, class Multiply>
__device__ inline void run_tiles(const Fetch& fetch, const Multiply& multiply) {
  if (thread() == 0) tile_room().ring.make(1, kTileWarps * Cluster);
  sync_cluster();
  if (warp() < kTileWarps) {
    set_registers<232, true>();
    TileSums<Cluster> sums;
    multiply(sums);
    if (lane() == 0) finish_stores<0>();
  } else {
    set_registers<40, false>();
    TileFetcher<Cluster> fetcher;
    if (thread() == kTileWarps * kWarp) fetch(fetcher);
  }
  // The other block still arrives at this one's barriers.
  sync_cluster();
}

}  // namespace graft::cuda
