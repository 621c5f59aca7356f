#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// They do not depend on one another.
void multiply(Launcher& gpu, std::span<const Gemm> gemms);

/// Short sums, such as that of LoRA's update, are not worth a pass of their own over the output.
inline bool is_long(const Term& term) { return term.a.cols > 64; }

/// The same values, with rows for columns.
Gemm transposed(Gemm gemm);

/// For the kernels of tiles.cu.
inline Grid over_tiles(Index tiles_down, Index cols) {
  return {{tiles_down * ceil_div(cols, kTile), 1, 1}, {kBlockThreads, 1}, kTileSharedBytes};
}

/// Whether a column of a right factor lies in one piece, as the kernels of few_rows.cu need it.
inline bool has_whole_columns(const Matrix& b) { return b.row_stride == 1; }

}  // namespace graft::cuda
