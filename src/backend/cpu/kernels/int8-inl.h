// Dot products of GGUF's blocks with activations rounded to int8. Included once per instruction
// set.
#if defined(GRAFT_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INT8_INL_H
#undef GRAFT_INT8_INL_H
#else
#define GRAFT_INT8_INL_H
#endif

#include <algorithm>

#include "backend/cpu/kernels/rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

inline void round_to_int8(const Matrix& a, Index group, const Int8Rows& to) {
  for (Index at = 0; at < a.size(); at += kPiece) {
    const float scale = round_piece(row_of(a, at / a.cols, at % a.cols), to.codes + at);
    for (Index first = at; first < at + kPiece; first += group) {
      to.scales[first / group] = scale;
      to.sums[first / group] =
          scale * static_cast<float>(sum_codes(to.codes + first, group).total());
    }
  }
}

/// The exact sum of each four neighbouring products. `Small` weights are from 0 to 63.
template <bool Small>
HWY_INLINE NarrowFloats sums_of_four(Codes weights, Codes activations) {
  const hn::RebindToSigned<NarrowTag> wide;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // The instruction takes one side as unsigned, and saturates each pair's sum. With the sign moved
  // across, that sum is at most 2 * 128 * 127, which fits.
  const __m256i pairs = Small
                            ? _mm256_maddubs_epi16(weights.raw, activations.raw)
                            : _mm256_maddubs_epi16(_mm256_abs_epi8(weights.raw),
                                                   _mm256_sign_epi8(activations.raw, weights.raw));
  const hn::Vec<decltype(wide)> sums{_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))};
#else
  const hn::RebindToSigned<PairTag> tag;
  const auto left = hn::BitCast(tag, weights);
  const auto right = hn::BitCast(tag, activations);
  const auto low = [](auto both) GRAFT_LAMBDA { return hn::ShiftRight<8>(hn::ShiftLeft<8>(both)); };
  const auto pairs = hn::BitCast(
      wide, low(left) * low(right) + hn::ShiftRight<8>(left) * hn::ShiftRight<8>(right));
  const auto sums = hn::ShiftRight<16>(pairs) + hn::ShiftRight<16>(hn::ShiftLeft<16>(pairs));
#endif
  return hn::ConvertTo(NarrowTag(), sums);
}

/// The dot products of one column of weights with `Rows` rows of activations.
template <class Block, int Rows>
class Int8Dots {
 public:
  // Rows that are missing repeat the last one.
  HWY_INLINE Int8Dots(const Int8Rows& a, Index first_row) : a_(a) {
    for (int r = 0; r < Rows; ++r) {
      starts_[r] = std::min(first_row + r, a.rows - 1) * (a.depth / Block::kValues);
      sums_[r][0] = sums_[r][1] = hn::Zero(NarrowTag());
      shifted_[r] = hn::Zero(GroupTag());
    }
  }

  HWY_INLINE void add(const Block& block, Index index) {
    const Factors<Block> factors(block);
    float scales[Rows][Block::kGroups];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) scale_groups(factors, r, index, scales[r]);
    if constexpr (Block::kGroups > 1) spill(scales);
    unrolled<Block::kValues, kByteLanes>([&](auto at) GRAFT_LAMBDA {
      if constexpr (kCountsRanks<Block>) {
        add_vector(hn::BitCast(CodeTag(), load_ranks<at>(block)), index, at, scales);
      } else {
        add_vector(load_codes<at>(block), index, at, scales);
      }
    });
  }

  HWY_INLINE float total(int r) const {
    const float shifted = hn::GetLane(hn::SumOfLanes(GroupTag(), shifted_[r]));
    return hn::GetLane(hn::SumOfLanes(NarrowTag(), sums_[r][0] + sums_[r][1])) +
           (Block::kShifted ? 1 : Block::kMinCode) * shifted;
  }

 private:
  static constexpr int kGroupLanes = std::min(Block::kGroups, kNarrowLanes);
  using GroupTag = hn::CappedTag<float, kGroupLanes>;

  // Where ranks stand in for codes, `kMinCode` times the scale acts as a shift.
  HWY_INLINE void scale_groups(const Factors<Block>& factors, int r, Index index, float* scales) {
    const Index first = (starts_[r] + index) * Block::kGroups;
    for (int at = 0; at < Block::kGroups; at += kGroupLanes) {
      const auto scale = hn::LoadU(GroupTag(), factors.scales + at);
      if constexpr (kCountsRanks<Block>) {
        const auto shift = Block::kShifted ? hn::LoadU(GroupTag(), factors.shifts + at) : scale;
        shifted_[r] = hn::MulAdd(shift, hn::LoadU(GroupTag(), a_.sums + first + at), shifted_[r]);
      }
      hn::StoreU(scale * hn::LoadU(GroupTag(), a_.scales + first + at), GroupTag(), scales + at);
    }
  }

  HWY_INLINE void add_vector(Codes weights, Index index, int at,
                             const float (&scales)[Rows][Block::kGroups]) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const float* factor = scales[r] + at / Block::kGroup;
      NarrowFloats scale = hn::Set(NarrowTag(), factor[0]);
      if constexpr (Block::kGroup < kByteLanes) {
        scale = hn::ConcatUpperLower(NarrowTag(), hn::Set(NarrowTag(), factor[1]), scale);
      }
      const Codes codes =
          hn::LoadU(CodeTag(), a_.codes + (starts_[r] + index) * Block::kValues + at);
      NarrowFloats& sum = sums_[r][at / kByteLanes % 2];
      sum = hn::MulAdd(scale, sums_of_four<kCountsRanks<Block>>(weights, codes), sum);
    }
  }

  const Int8Rows& a_;
  /// Each row's first block.
  Index starts_[Rows];
  /// Two, so that one multiply-add need not wait for the last.
  NarrowFloats sums_[Rows][2];
  hn::Vec<GroupTag> shifted_[Rows];
};

template <class Block, int Rows>
HWY_INLINE void add_column(const Int8Rows& a, Index row, const Block* column, float* sums,
                           Index stride) {
  // The hardware stops prefetching at the end of each page.
  constexpr Index kBytesAhead = 2048;
  Int8Dots<Block, Rows> dots(a, row);
  for (Index i = 0; i < a.depth / Block::kValues; ++i) {
    prefetch_ahead<sizeof(Block)>(column + i, kBytesAhead);
    dots.add(column[i], i);
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    if (row + r < a.rows) sums[(row + r) * stride] += dots.total(r);
  }
}

// Four rows share the unpacking of the weights, except in the portable build, where the products
// outweigh it. Each row's sum is the same either way.
template <class Block>
HWY_NOINLINE void add_int8_dots_from(const Int8Rows a, const Matrix b, const Matrix sums) {
  constexpr int kTile = 4;
  for (Index col = 0; col < sums.cols; ++col) {
    const auto* column =
        reinterpret_cast<const Block*>(b.data) + b.position(0, col) / Block::kValues;
    float* out = sums.floats() + col;
    Index row = 0;
    if constexpr (kByteLanes == kPiece) {
      for (; row + kTile - 1 <= a.rows; row += kTile) {
        add_column<Block, kTile>(a, row, column, out, sums.row_stride);
      }
    }
    for (; row < a.rows; ++row) add_column<Block, 1>(a, row, column, out, sums.row_stride);
  }
}

inline void add_int8_dots(const Int8Rows& a, const Matrix& b, const Matrix& sums) {
  blocks::with_layout(b.type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
    add_int8_dots_from<Block>(a, b, sums);
  });
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
