#include "backend/cuda/weight_strips.h"

#include "backend/cuda/gemms.h"

namespace graft::cuda {
namespace {

constexpr Index kCopyBytes = 16;
/// The neighbours that a lane decodes with one scale.
constexpr Index kLaneValues = SkinnyWork::kStep / 4;

/// Whether each column begins a tile, and a shift of a value's number gives its tile from there.
bool has_regular_scales(const Matrix& b) {
  const Scales& scales = *b.scales;
  const Index first = (scales.origin + b.offset) % scales.row_length;
  const Index width = scales.tile_cols;
  const bool shifts =
      width >= kLaneValues && std::has_single_bit(static_cast<std::uint64_t>(width));
  if (b.col_stride != scales.row_length) {
    const Index end = first + (b.cols - 1) * b.col_stride + b.rows;
    return shifts && first % width == 0 && b.col_stride % width == 0 && end <= scales.row_length;
  }
  return first + b.rows <= scales.row_length &&
         (first + b.rows <= width || (shifts && first % width == 0));
}

}  // namespace

bool starts_line(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kCopyBytes == 0;
}

bool has_strips(const Matrix& b) {
  if (b.type != DType::BF16 && !is_quantized(b.type)) return false;
  const Index unit = std::max(kLaneValues, block_values(b.type));
  if (!has_whole_columns(b) || b.size() == 0 || (b.rows | b.col_stride | b.offset) % unit != 0) {
    return false;
  }
  return starts_line(b.data + storage_bytes(b.type, b.offset)) &&
         starts_line(b.data + storage_bytes(b.type, b.position(b.rows, b.cols - 1))) &&
         (b.scales == nullptr || has_regular_scales(b));
}

Grid over_strips(const Launcher& gpu, Index strips, Index rows_apart, int warp_bytes) {
  // Fewer warps have longer shares of the sum, which is better once the blocks fill the GPU.
  constexpr Index kManyBlocks = 2;
  const int warps = strips * rows_apart >= kManyBlocks * gpu.multiprocessors() ? 4 : 8;
  return {{strips, rows_apart, 1}, {warps * kWarp, 1}, Index{warps} * warp_bytes};
}

}  // namespace graft::cuda
