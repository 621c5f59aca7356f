#pragma once

// The kernels for a `Term` that is multiplied in int8 (W8A8). Any weights are rounded as they are
// packed, along the axis that is summed, so one kernel serves the forward and the backward GEMM.

#include "backend/cpu/kernels/gemm.h"

namespace graft::cpu {

struct W8A8Term {
  const std::byte* strip = nullptr;
  const std::byte* panels = nullptr;
  Index groups = 0;
};

struct W8A8Kernels {
  /// A left operand is [strip of rows][group], and a right one [panel of columns][group].
  Index strip_rows;
  Index strip_group_bytes;
  /// It divides the float kernels' widest.
  Index panel_cols;
  Index panel_group_bytes;

  /// Fills a strip from the row-major `a`, which has at most a strip's rows.
  void (*round_strip)(const Matrix& a, std::byte* strip);
  /// From the widest float panel, `groups` deep, fills that many groups of each panel that it
  /// covers. Those are `panel_bytes` apart.
  void (*round_panels)(const std::byte* floats, Index groups, std::byte* panels, Index panel_bytes);
  /// As GemmKernels::multiply, for one strip. The float terms' panels are `panel_cols` wide.
  void (*multiply)(std::span<const W8A8Term> bytes, std::span<const PackedTerm> floats,
                   const Epilogue& epilogue);
  /// As GemmKernels::spin.
  double (*spin)(Index rounds);
};

W8A8Kernels w8a8_kernels(Isa isa, DType compute);

}  // namespace graft::cpu
