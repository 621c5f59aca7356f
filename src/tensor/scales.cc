#include "tensor/scales.h"

#include "base/arithmetic.h"

namespace graft {

Index total_bytes(const StoredTensor& tensor) {
  const Index own = std::ssize(tensor.bytes);
  if (tensor.scales == nullptr) return own;
  const Scales& scales = *tensor.scales;
  const Index tiles = ceil_div(element_count(tensor.shape) / scales.row_length, scales.tile_rows) *
                      ceil_div(scales.row_length, scales.tile_cols);
  if (scales.codes == nullptr) return own + float_bytes(scales.type, tiles);
  return own + tiles + float_bytes(scales.type, ceil_div(tiles, scales.codes_per_factor));
}

}  // namespace graft
