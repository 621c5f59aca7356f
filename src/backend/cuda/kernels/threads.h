#pragma once

// How threads find their work, and what they do together. launch.h has the host's side.

#include <cmath>

#include "backend/cuda/kernels/catalog.h"
#include "backend/cuda/kernels/ptx.h"
#include "platform/arithmetic.h"

/// Defines a kernel of the catalog, whose argument is `job`. What follows the name are its launch
/// bounds.
#define GRAFT_KERNEL_WITH(name, ...)                                                       \
  __device__ __forceinline__ void run_##name(const decltype(kernel::name)::Argument& job); \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                \
      graft_##name(const __grid_constant__ decltype(kernel::name)::Argument job) {         \
    follow_last_kernel();                                                                  \
    run_##name(job);                                                                       \
  }                                                                                        \
  __device__ __forceinline__ void run_##name(const decltype(kernel::name)::Argument& job)
#define GRAFT_KERNEL(name) GRAFT_KERNEL_WITH(name, kBlockThreads)

namespace graft::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

/// By value, unlike the standard's: a kernel cannot refer to a constant of the host.
__device__ inline Index imin(Index left, Index right) { return left < right ? left : right; }
__device__ inline Index imax(Index left, Index right) { return left > right ? left : right; }

__device__ inline int thread() { return static_cast<int>(threadIdx.x); }
/// The same, for what a loop should work out anew and not keep in registers.
__device__ inline int thread_anew() {
  int own = thread();
#ifdef __CUDACC__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(own));
#endif
  return own;
}
__device__ inline int lane() { return thread() % kWarp; }
__device__ inline int warp() { return thread() / kWarp; }
__device__ inline Index own_item() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Calls `body(part, i)` for each `strip[part][i]` that a lane has.
template <int Cols, class Body>
__device__ inline void for_strip(const Body& body) {
#pragma unroll
  for (int part = 0; part < Cols / 8; ++part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) body(part, i);
  }
}

__device__ inline int strip_col(int part, int i) { return part * 8 + lane() % 4 * 2 + i % 2; }

/// A thread's place in a matrix. Past its end it is false.
struct Place {
  Index row;
  Index col;
  bool inside;
};

/// With a thread for every `step` columns.
__device__ inline Place own_place(Index rows, Index cols, int step = 1) {
  const Index across = ceil_div(cols, step);
  const Index row = own_item() / across;
  return {row, (own_item() - row * across) * step, row < rows};
}

/// Among the `Lanes` neighbours. All get the same bits.
template <int Lanes = kWarp>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int apart = Lanes / 2; apart > 0; apart /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, apart);
  }
  return value;
}

template <int Lanes = kWarp>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int apart = Lanes / 2; apart > 0; apart /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, apart));
  }
  return value;
}

/// How many lanes before this one are in the mask.
__device__ inline int lanes_before(unsigned mask) { return __popc(mask & ((1U << lane()) - 1)); }

// A team shares one item. It is a warp, or a whole block. After over_small_teams it may also be
// kSmallTeam lanes, and then no thread may leave before the team's last sum.

__device__ inline int team_size() { return static_cast<int>(blockDim.x); }
__device__ inline Index team_item() { return Index{blockIdx.x} * blockDim.y + threadIdx.y; }

template <class Join>
__device__ inline float join_warps(float own, const Join& join) {
  if (team_size() == kWarp) return own;
  __shared__ float values[kBlockThreads / kWarp];
  if (lane() == 0) values[warp()] = own;
  __syncthreads();
  float all = values[0];
  for (int i = 1; i < team_size() / kWarp; ++i) all = join(all, values[i]);
  __syncthreads();
  return all;
}

__device__ inline float team_sum(float value) {
  if (team_size() == kSmallTeam) return warp_sum<kSmallTeam>(value);
  return join_warps(warp_sum(value), [](float left, float right) { return left + right; });
}

__device__ inline float team_max(float value) {
  return join_warps(warp_max(value), [](float left, float right) { return fmaxf(left, right); });
}

/// Calls `body(column)` for this thread's part of a team's columns, `step` at a time.
template <class Body>
__device__ inline void for_team_columns(Index cols, int step, const Body& body) {
  for (Index col = Index{thread()} * step; col < cols; col += Index{team_size()} * step) body(col);
}

/// The last of `count` things whose ascending `start(index)` is at most `value`.
template <class Start>
__device__ inline Index last_at_most(Index count, Index value, const Start& start) {
  Index low = 0;
  for (Index high = count; high - low > 1;) {
    const Index middle = (low + high) / 2;
    if (start(middle) <= value) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

__device__ inline Index span_index(std::span<const Span> spans, Index row) {
  return last_at_most(std::ssize(spans), row, [=](Index i) { return spans[i].begin; });
}

__device__ inline const Span& span_of(std::span<const Span> spans, Index row) {
  return spans[span_index(spans, row)];
}

/// A tile of a span that has `rows_each` rows for each token. See first_tile.
struct SpanTile {
  const Span& span;
  /// Counted within the span. Beyond its end for a number that is left over.
  Index first;
};

__device__ inline SpanTile span_tile(std::span<const Span> spans, Index number, Index tile,
                                     Index rows_each = 1) {
  const auto start = [=](Index i) { return first_tile(spans[i].begin * rows_each, i, tile); };
  const Index index = last_at_most(std::ssize(spans), number, start);
  return {spans[index], (number - start(index)) * tile};
}

}  // namespace graft::cuda
