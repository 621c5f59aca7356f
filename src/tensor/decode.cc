#include "tensor/decode.h"

#include <algorithm>

#include "tensor/blocks.h"
#include "tensor/scales.h"

namespace graft {
namespace {

template <class Block>
void decode_from(const Block* blocks, Index position, std::span<float> values) {
  while (!values.empty()) {
    const Block& block = blocks[position / Block::kValues];
    const auto first = static_cast<int>(position % Block::kValues);
    const int group = first / Block::kGroup;
    const Index count = std::min<Index>(Block::kGroup - first % Block::kGroup, std::ssize(values));
    const float scale = block.scale(group);
    // The one addend that changes nothing, not even the sign of a zero.
    float shift = -0.0F;
    if constexpr (Block::kShifted) shift = block.shift(group);
    for (int i = 0; i < count; ++i) {
      values[i] = scale * static_cast<float>(blocks::code_at(block, first + i)) + shift;
    }
    position += count;
    values = values.subspan(count);
  }
}

void decode_from(DType type, const std::byte* stored, Index position, std::span<float> values) {
  blocks::with_layout(type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
    decode_from(reinterpret_cast<const Block*>(stored), position, values);
  });
}

float unscaled(const Matrix& matrix, Index position) {
  if (matrix.type == DType::FP8) return e4m3_to_f32(matrix.data[position]);
  const auto pair = std::to_integer<unsigned>(matrix.data[position / 2]);
  if (matrix.type == DType::FP4) return kFp4Levels[position % 2 == 0 ? pair & 15 : pair >> 4];
  return kNf4Levels[position % 2 == 0 ? pair >> 4 : pair & 15];
}

}  // namespace

void decode_blocks(DType type, const std::byte* stored, std::span<float> values) {
  ensure(std::ssize(values) % block_values(type) == 0, "to decode whole blocks");
  decode_from(type, stored, 0, values);
}

void decode_run(const Matrix& matrix, Index position, std::span<float> values) {
  if (!is_quantized(matrix.type)) {
    decode_values(matrix.type, matrix.data + float_bytes(matrix.type, position), values);
  } else if (is_self_contained(matrix.type)) {
    decode_from(matrix.type, matrix.data, position, values);
  } else {
    ensure(matrix.scales != nullptr, "weights to come with their scales");
    for (Stretches stretch(*matrix.scales, position, std::ssize(values)); stretch.next();) {
      const float scale = stretch.scale();
      for (Index i = stretch.first(); i < stretch.end(); ++i) {
        values[i] = scale * unscaled(matrix, position + i);
      }
    }
  }
}

}  // namespace graft
