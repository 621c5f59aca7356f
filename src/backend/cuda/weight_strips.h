#pragma once

// The host's side of kernels/weight_strip.h.

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// Whether an asynchronous copy can start there.
bool starts_line(const std::byte* address);

/// A right factor's columns must be whole blocks and pieces. They are copied in whole lines, which
/// must stay within the matrix.
bool has_strips(const Matrix& b);

/// A block for each strip, and each value of blockIdx.y.
Grid over_strips(const Launcher& gpu, Index strips, Index rows_apart, int warp_bytes);

}  // namespace graft::cuda
