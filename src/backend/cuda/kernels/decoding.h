#pragma once

// Reading weights of every type, to the bits of tensor/decode.h.

#include "backend/cuda/kernels/values.h"
#include "tensor/blocks.h"
#include "tensor/scales.h"

namespace graft::cuda {
namespace decoding {

// A kernel cannot read the host's tables.
__device__ const blocks::Levels kIq4Codes = blocks::kIq4Levels;
__device__ const blocks::Levels kFp4Codes = blocks::kFp4Levels;
__device__ const std::array<float, 16> kNf4Values = kNf4Levels;
__device__ const std::array<float, 16> kFp4Values = kFp4Levels;

template <class Block>
__device__ inline int code_of(const Block& block, int i) {
  if constexpr (blocks::HasLevels<Block>) {
    return (Block::kType == DType::MXFP4 ? kFp4Codes : kIq4Codes)[block.low[i]];
  } else {
    return blocks::code_at(block, i);
  }
}

/// A run that starts at a multiple of its length lies in one group.
__device__ inline Run of_blocks(DType type, const std::byte* data, std::uint64_t position) {
  return blocks::visit_layout(type, [=]<class Block>(blocks::Tag<Block> /*tag*/) {
    const Block& block = reinterpret_cast<const Block*>(data)[position / Block::kValues];
    const int first = static_cast<int>(position % Block::kValues) & -kRun;
    const float scale = block.scale(first / Block::kGroup);
    float shift = -0.0F;
    if constexpr (Block::kShifted) shift = block.shift(first / Block::kGroup);
    return make_run(
        [&](int i) { return scale * static_cast<float>(code_of(block, first + i)) + shift; });
  });
}

__device__ inline float unscaled(DType type, const std::byte* data, Index position) {
  if (type == DType::FP8) return e4m3_to_f32(data[position]);
  const auto pair = std::to_integer<unsigned>(data[position >> 1]);
  const bool even = (position & 1) == 0;
  if (type == DType::FP4) return kFp4Values[even ? pair & 15 : pair >> 4];
  return kNf4Values[even ? pair >> 4 : pair & 15];
}

__device__ inline float scale_of(const Scales& scales, Index tile) {
  if (scales.exponents != nullptr) return e8m0_to_f32(scales.exponents[tile]);
  if (scales.codes == nullptr) return load_value(scales.type, scales.factors, tile);
  const float level =
      load_value(DType::F32, scales.levels, std::to_integer<int>(scales.codes[tile]));
  const Index factor = Stretches::quotient(tile, scales.codes_per_factor);
  return level * load_value(scales.type, scales.factors, factor) + scales.shift;
}

// Out of line, since every kernel that reads weights would else hold all types several times.
static __device__ __noinline__ Run quantized(DType type, const std::byte* data,
                                             const Scales* scales, Index position, int count) {
  const bool has_blocks = is_self_contained(type);
  if (has_blocks && position % kRun == 0 && count == kRun) return of_blocks(type, data, position);
  Run run{};
  if (has_blocks) {
    for (int done = 0; done < count;) {
      const int lead = static_cast<int>((position + done) % kRun);
      const Run whole = of_blocks(type, data, position + done - lead);
      for_run([&](int i) {
        for_run([&](int j) {
          run[i] = i < count && i - done == j - lead && j >= lead ? whole[j] : run[i];
        });
      });
      done += kRun - lead;
    }
    return run;
  }
  for (Stretches stretch(*scales, position, count); stretch.next();) {
    const float scale = scale_of(*scales, stretch.tile());
    for_run([&](int i) {
      if (i >= stretch.first() && i < stretch.end())
        run[i] = scale * unscaled(type, data, position + i);
    });
  }
  return run;
}

}  // namespace decoding

/// Up to kRun of the `count` values that follow one another in memory from [row, col] on.
__device__ inline Run decode_run(const Matrix& m, Index row, Index col, Index count) {
  if (!is_quantized(m.type)) return load_run(m.type, m.at(row, col), count);
  return decoding::quantized(m.type, m.data, m.scales, m.position(row, col),
                             static_cast<int>(imin(count, kRun)));
}

}  // namespace graft::cuda
