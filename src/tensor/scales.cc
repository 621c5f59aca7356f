#include "tensor/scales.h"

#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {

Index total_bytes(const StoredTensor& tensor) {
  const Index own = std::ssize(tensor.bytes);
  if (tensor.scales == nullptr) return own;
  const Scales& scales = *tensor.scales;
  const Index count = element_count(tensor.shape);
  const Index tiles = ceil_div(ceil_div(count, scales.row_length), scales.tile_rows) *
                      ceil_div(std::min(count, scales.row_length), scales.tile_cols);
  if (scales.exponents != nullptr) return own + tiles;
  if (scales.codes == nullptr) return own + float_bytes(scales.type, tiles);
  return own + tiles + float_bytes(scales.type, ceil_div(tiles, scales.codes_per_factor));
}

void repack_as_mxfp4(const StoredTensor& tensor, Index first_row, Index rows, std::byte* to) {
  ensure(tensor.type == DType::FP4, "to repack an FP4 tensor");
  const StoredTensor range = tensor.row_range(first_row, rows);
  const std::byte* exponent = range.scales->exponents + range.scales->origin / kFp4Tile;
  constexpr Index kHalf = kFp4Tile / 2;
  for (Index start = 0; start < std::ssize(range.bytes); start += kHalf) {
    const auto code = [&](Index i) {
      return range.bytes[start + i / 2] >> i % 2 * 4 & std::byte{15};
    };
    *to++ = *exponent++;
    for (Index i = 0; i < kHalf; ++i) *to++ = code(i) | code(kHalf + i) << 4;
  }
}

}  // namespace graft
