#include "tensor/quantize.h"

#include <algorithm>
#include <cmath>

#include "platform/arithmetic.h"
#include "platform/error.h"
#include "tensor/buffer.h"
#include "tensor/decode.h"
#include "tensor/encode.h"
#include "tensor/scales.h"

namespace graft {
namespace {

constexpr Index kNf4Tile = 64;
// Whole blocks of every type.
constexpr Index kValuesPerTask = 8192;

unsigned nearest_nf4(float value) {
  unsigned code = 0;
  for (unsigned step = 8; step > 0; step /= 2) {
    const float border = (kNf4Levels[code + step - 1] + kNf4Levels[code + step]) / 2;
    code += value > border ? step : 0;
  }
  return code;
}

void encode_nf4(std::span<const float> values, std::byte* stored, float* factors) {
  check_quantizable(DType::NF4, values);
  for (Index first = 0; first < std::ssize(values); first += kNf4Tile) {
    const auto tile = values.subspan(first, std::min(kNf4Tile, std::ssize(values) - first));
    float largest = 0;
    for (const float value : tile) largest = std::max(largest, std::fabs(value));
    *factors++ = largest;
    const float inverse = 1 / std::max(largest, 1e-38F);
    for (std::size_t i = 0; i < tile.size(); i += 2) {
      const float second = i + 1 < tile.size() ? tile[i + 1] : 0;
      *stored++ = static_cast<std::byte>(nearest_nf4(tile[i] * inverse) << 4 |
                                         nearest_nf4(second * inverse));
    }
  }
}

DType with_short_blocks(DType type) {
  switch (type) {
    case DType::Q2_K:
    case DType::Q3_K:
      return DType::Q4_0;
    case DType::Q4_K:
      return DType::Q5_0;
    case DType::Q5_K:
      return DType::Q5_1;
    case DType::Q6_K:
      return DType::Q8_0;
    case DType::IQ4_XS:
      return DType::IQ4_NL;
    default:
      return type;
  }
}

}  // namespace

QuantizedTensor quantize(const StoredTensor& matrix, DType type, ThreadPool& pool) {
  ensure((is_self_contained(type) || type == DType::NF4) &&
             fitting_type(type, matrix.row_length()) == type,
         "to quantise to a type that fits the rows");
  const Matrix from = matrix.matrix();
  const Index bytes = storage_bytes(type, from.size());
  const Index tiles = type == DType::NF4 ? ceil_div(from.size(), kNf4Tile) : 0;
  const Index factor_bytes = round_up(storage_bytes(DType::F32, tiles), 64);
  const Buffer storage = allocate_host(factor_bytes + bytes);
  auto* factors = reinterpret_cast<float*>(storage.get());
  std::byte* codes = storage.get() + factor_bytes;

  pool.run(ceil_div(from.size(), kValuesPerTask), [&](Index task, int /*worker*/) {
    const Index first = task * kValuesPerTask;
    std::array<float, kValuesPerTask> buffer;
    const auto values = std::span(buffer).first(std::min(kValuesPerTask, from.size() - first));
    decode_run(from, from.offset + first, values);
    if (type == DType::NF4) {
      encode_nf4(values, codes + storage_bytes(type, first), factors + first / kNf4Tile);
    } else {
      encode_values(type, values, codes + storage_bytes(type, first));
    }
  });

  StoredTensor tensor{type, matrix.shape, std::span(codes, bytes)};
  if (type == DType::NF4) {
    tensor.scales = std::make_shared<Scales>(
        Scales{.row_length = from.size(), .tile_cols = kNf4Tile, .factors = storage.get()});
  }
  return {tensor, storage};
}

DType fitting_type(DType wanted, Index row_length) {
  if (!is_self_contained(wanted)) return wanted;
  for (const DType type : {wanted, with_short_blocks(wanted)}) {
    if (row_length % block_values(type) == 0) return type;
  }
  return DType::F16;
}

}  // namespace graft
