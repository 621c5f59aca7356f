#include "backend/cuda/tensor_maps.h"

#include <bit>

#include "backend/cuda/driver.h"

namespace graft::cuda {

TensorMap map_of(const Matrix& lines, int box_lines) {
  const auto wide = [](Index value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(lines.cols), wide(lines.rows)};
  const cuuint64_t stride = wide(storage_bytes(lines.type, lines.row_stride));
  const std::array box{static_cast<cuuint32_t>(kLineBytes / storage_bytes(lines.type, 1)),
                       static_cast<cuuint32_t>(box_lines)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
            &map,
            lines.type == DType::F32   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
            : lines.type == DType::FP8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                       : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2, lines.data, sizes.data(), &stride, box.data(), steps.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace graft::cuda
