#pragma once

// Runs a kernel's blocks one after the other, each thread on a stack of its own. A warp goes as far
// as it can before the next one starts, and the order of blocks, warps and lanes changes from
// launch to launch. So a missing barrier gives wrong values here, not only now and then on a GPU.

#include <array>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "emulation/builtins.h"

namespace graft::emulation {

inline constexpr int kLanes = 32;

/// The blocks of a cluster run together.
void run_grid(uint3 grid, uint3 block, unsigned cluster, std::size_t shared_bytes,
              FunctionRef<void()> kernel);

/// Of the block that is running. It starts as NaN.
std::span<std::byte> block_memory();
unsigned block_in_cluster();
/// The same place in another block of the cluster.
std::byte* in_block(const void* shared, int block);

/// Each lane's `own`, by its number.
using LaneData = std::array<void*, kLanes>;

/// Waits for all lanes of the warp, which must come with the same `action`. That runs once.
void meet_warp(void* own, void (*action)(const LaneData&));

/// Lets the other threads run until `done`. Dies if none of them can.
void wait_until(FunctionRef<bool()> done);

/// What a thread has started, which happens no sooner than it must.
struct Unfinished {
  /// Where to, and where from, or null for zeros.
  std::vector<std::pair<void*, const void*>> copies;
  std::deque<std::vector<std::function<void()>>> matmul_groups;
  std::vector<std::function<void()>> matmuls;
  std::deque<std::function<void()>> stores;

  void land_copies();
};

Unfinished& unfinished();

/// Waits for all threads of the cluster that have not ended.
void meet_cluster();

}  // namespace graft::emulation
