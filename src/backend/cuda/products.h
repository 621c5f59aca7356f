#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

void multiply(Launcher& gpu, const Product& product);

/// For the kernels of tiles.cu.
inline Grid over_tiles(Index tiles_down, Index cols) {
  return {{tiles_down * ceil_div(cols, kTile), 1, 1}, {kBlockThreads, 1}, kTileSharedBytes};
}

/// Whether a column of a right factor lies in one piece, as the kernels of few_rows.cu need it.
inline bool has_whole_columns(const Matrix& b) { return b.row_stride == 1; }

}  // namespace graft::cuda
