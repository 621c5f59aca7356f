#pragma once

#include "backend/cuda/kernels/hopper_catalog.h"

namespace graft::cuda {

/// For TMA to move `box_lines` of these rows at a time. They must be aligned.
TensorMap map_of(const Matrix& lines, int box_lines);

}  // namespace graft::cuda
