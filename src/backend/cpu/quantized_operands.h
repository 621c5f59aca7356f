#pragma once

// Quantised weights reach the float kernels through a buffer that fits the first cache, so no
// kernel is compiled for more than the three float types. These take any type.

#include "backend/cpu/workers.h"

namespace graft::cpu {

/// See GemmKernels::pack.
void pack_any(const Workers& workers, const Matrix& b, const Panels& to);

/// See GemmKernels::add_dots.
void add_dots_any(const Workers& workers, const Term& term, const Matrix& sums);

/// See RowKernels::blend. `from` is one row with its values side by side, or a single value.
void blend_any(const Workers& workers, const Matrix& from, float scale, Row to, float keep);

}  // namespace graft::cpu
