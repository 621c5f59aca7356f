#pragma once

// The shapes of launches. kernels/threads.h has the threads' side.

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/catalog.h"
#include "platform/arithmetic.h"

namespace graft::cuda {

struct Grid {
  std::array<Index, 3> blocks{1, 1, 1};
  std::array<int, 2> threads{kBlockThreads, 1};
  Index shared_bytes = 0;
  /// This many neighbouring blocks run together.
  int cluster = 1;

  /// The same for each value of blockIdx.y.
  Grid times(Index count) const { return {{blocks[0], count, blocks[2]}, threads, shared_bytes}; }
};

/// See own_item and own_place.
inline Grid over_items(Index count) { return {{ceil_div(count, kBlockThreads), 1, 1}}; }
inline Grid over_values(const Matrix& m) { return over_items(m.size()); }
inline Grid over_runs(Index rows, Index cols) { return over_items(rows * ceil_div(cols, kRun)); }
inline Grid over_runs(const Matrix& m) { return over_runs(m.rows, m.cols); }

/// A team for each item, large enough for a thread to have about two runs of its `width` values.
inline Grid over_teams(Index count, Index width) {
  const auto wanted = std::bit_ceil(static_cast<std::uint64_t>(ceil_div(width, Index{2} * kRun)));
  if (wanted > kWarp) {
    return {{count, 1, 1}, {static_cast<int>(std::min<std::uint64_t>(wanted, kBlockThreads)), 1}};
  }
  constexpr int kWarps = 4;
  return {{ceil_div(count, kWarps), 1, 1}, {kWarp, kWarps}};
}

/// The same for a kernel that also takes teams of less than a warp, as suit a head.
inline Grid over_small_teams(Index count, Index width) {
  if (width > 2 * kRun * kSmallTeam) return over_teams(count, width);
  constexpr int kTeams = 128 / kSmallTeam;
  return {{ceil_div(count, kTeams), 1, 1}, {kSmallTeam, kTeams}};
}

/// Whether each row starts at a multiple of 16 bytes, as the tensor cores' kernels need it.
inline bool has_aligned_rows(const Matrix& m) {
  return m.row_major() && m.row_stride >= m.cols &&
         (reinterpret_cast<std::uintptr_t>(m.data) | float_bytes(m.type, m.row_stride)) % 16 == 0;
}

/// A block of one warp for each item, with this many floats of shared memory.
inline Grid over_warps(Index count, Index floats = 0) {
  return {{count, 1, 1}, {kWarp, 1}, float_bytes(DType::F32, floats)};
}

}  // namespace graft::cuda
