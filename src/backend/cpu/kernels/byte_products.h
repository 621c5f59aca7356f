#pragma once

// The kernels for a `Term` that is multiplied in bytes. Any weights are rounded as they are packed,
// along the axis that is summed, so one kernel serves the forward and the backward product.

#include "backend/cpu/kernels/products.h"

namespace graft::cpu {

/// Not a power of two, so that a tile's rows fall into different sets of the first cache.
inline constexpr Index kByteSumCols = kMostBlockCols + 64;

struct ByteKernels {
  /// A left operand is [strip of rows][group], and a right one [panel of columns][group]. A panel
  /// is as wide as the float kernels' widest.
  Index strip_rows;
  Index strip_group_bytes;
  Index panel_group_bytes;

  /// Fills a strip from the row-major `a`, which has at most a strip's rows.
  void (*round_strip)(const Matrix& a, std::byte* strip);
  /// Fills `groups` groups of a panel from `factor` times a float panel of that depth.
  void (*round_panel)(const std::byte* floats, Index groups, float factor, std::byte* panel);
  /// Writes strip * panels to `sums`, or adds it. `sums` has room for a whole strip and whole
  /// panels, in rows of kByteSumCols. Meanwhile `out`, of the same shape, is fetched for writing.
  void (*multiply)(const std::byte* strip, const std::byte* panels, Index groups,
                   const Matrix& sums, bool add, const Matrix& out);
  /// As ProductKernels::spin.
  double (*spin)(Index rounds);
};

ByteKernels byte_kernels(Isa isa, DType compute);

}  // namespace graft::cpu
