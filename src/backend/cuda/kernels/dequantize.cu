// Quantised weights in bf16, for the matmuls of many rows.

#include "backend/cuda/kernels/weight_strip.h"

namespace graft::cuda {

// A block for each strip of rows, and matrix.
GRAFT_KERNEL_WITH(dequantize, kBlockThreads, 2) {
  const Matrix from = job.from[blockIdx.y].transposed();
  const Index first = Index{blockIdx.x} * SkinnyWork::kWarpColumns;
  const Index row = first + lane() / 4;
  const Index stride = job.to.row_stride / kRun;
  uint4* own = reinterpret_cast<uint4*>(job.to.data) + (blockIdx.y * from.cols + row) * stride;
  const std::array writes{row < from.cols, row + 8 < from.cols};
  with_strip(from, first, shared_memory(), [&](auto strip) GRAFT_INLINE {
    const auto is_inside = [&](int step) GRAFT_INLINE { return strip.has_piece(step); };
    share_steps(strip, is_inside, [&](int step, bool inside, const PiecePair& pieces) GRAFT_INLINE {
#pragma unroll
      for (int i = 0; i < 2 * kPiece / kRun; ++i) {
        if (!inside || !writes[i / 4]) continue;
        const auto word = [&](int j) { return pieces[i / 4][i % 4 * 4 + j]; };
        own[i / 4 * 8 * stride + first_of_piece(step) / kRun + i % 4] = {word(0), word(1), word(2),
                                                                         word(3)};
      }
    });
  });
}

}  // namespace graft::cuda
