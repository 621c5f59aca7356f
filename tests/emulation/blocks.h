#pragma once

// Runs a kernel's blocks one after the other, each thread on a stack of its own. A warp goes as far
// as it can before the next one starts, and the order of blocks, warps and lanes changes from
// launch to launch. So a missing barrier gives wrong values here, not only now and then on a GPU.

#include <array>
#include <span>

#include "base/function_ref.h"
#include "emulation/builtins.h"

namespace graft::emulation {

inline constexpr int kLanes = 32;

void run_grid(uint3 grid, uint3 block, std::size_t shared_bytes, FunctionRef<void()> kernel);

/// Of the block that is running. It starts as NaN.
std::span<std::byte> block_memory();

/// Each lane's `own`, by its number.
using LaneData = std::array<void*, kLanes>;

/// Waits for all lanes of the warp, which must come with the same `action`. That runs once.
void meet_warp(void* own, void (*action)(const LaneData&));

/// An asynchronous copy lands no sooner than it must.
void defer_copy(void* to, const void* from);
void land_copies();

}  // namespace graft::emulation
