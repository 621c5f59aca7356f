#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/quantized.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "backend/cpu/kernels/blocks-inl.h"
#include "tensor/scales.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

using Ints = hn::Vec<IntTag>;

HWY_INLINE Ints widen(const std::int8_t* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<std::int8_t, IntTag>(), from));
}

// The products of a shifted type are exact, so fusing them with the sum changes no bit.
template <int First, class Block>
HWY_INLINE void decode_piece(const Block& block, const Factors<Block>& factors, float* to) {
  HWY_ALIGN std::int8_t unpacked[kPiece];
  const std::int8_t* codes = unpacked;
  if constexpr (Block::kType == DType::Q8_0) {
    codes = reinterpret_cast<const std::int8_t*>(block.codes.data());
  } else {
    unrolled<kPiece, kByteLanes>([&](auto at) GRAFT_LAMBDA {
      hn::Store(load_codes<First + at>(block), CodeTag(), unpacked + at);
    });
    spill(unpacked);
  }
  unrolled<kPiece, kLanes>([&](int at) GRAFT_LAMBDA {
    const int group = (First + at) / Block::kGroup;
    const Floats code = hn::ConvertTo(FloatTag(), widen(codes + at));
    const Floats scale = splat(factors.scales[group]);
    if constexpr (Block::kShifted) {
      store(hn::MulAdd(scale, code, splat(factors.shifts[group])), f32_row(to), at);
    } else {
      store(scale * code, f32_row(to), at);
    }
  });
}

template <class Block>
HWY_NOINLINE void decode_blocks(const Matrix from, const Matrix to) {
  // Rows are too short and too far apart for the hardware to prefetch.
  const Index ahead = 16 * storage_bytes(Block::kType, from.row_stride);
  for (Index row = 0; row < from.rows; ++row) {
    const Index position = from.position(row);
    const Block* block = reinterpret_cast<const Block*>(from.data) + position / Block::kValues;
    float* out = to.floats(row);
    for (Index col = -(position % Block::kValues); col < from.cols;
         col += Block::kValues, ++block) {
      prefetch_block(*block, ahead);
      Factors<Block> factors(*block);
      if constexpr (Block::kGroups > 1) spill(factors);
      unrolled<Block::kValues, kPiece>([&](auto first) GRAFT_LAMBDA {
        if (Block::kGroups == 1 || (col + first > -kPiece && col + first < from.cols)) {
          decode_piece<first>(*block, factors, out + (col + first));
        }
      });
    }
  }
}

// E4M3 is the top of an f16 that is 256 times smaller, but for its one NaN.
HWY_INLINE void decode_fp8_piece(const std::byte* from, float scale, float* to) {
  const hn::RebindToSigned<PairTag> tag;
  HWY_ALIGN std::int16_t halves[kPiece];
  unrolled<kPiece, kByteLanes / 2>([&](int at) GRAFT_LAMBDA {
    const auto codes = load_bytes(hn::Rebind<std::int8_t, PairTag>(), from + at);
    const auto bits = hn::AndNot(hn::Set(tag, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(tag, codes)));
    const auto nan = (bits & hn::Set(tag, 0x3f80)) == hn::Set(tag, 0x3f80);
    hn::Store(bits | hn::VecFromMask(tag, nan), tag, halves + at);
  });
  spill(halves);
  unrolled<kPiece, kLanes>([&](int at) GRAFT_LAMBDA {
    const Floats values = load_f16(reinterpret_cast<const std::byte*>(halves + at));
    store(splat(256) * values * splat(scale), f32_row(to), at);
  });
}

HWY_INLINE Floats nf4_levels(Ints ranks) {
  const auto look_up = [&](Index first, Ints indices) GRAFT_LAMBDA {
    return hn::TableLookupLanes(load(f32_row(kNf4Levels.data()), first),
                                hn::IndicesFromVec(FloatTag(), indices));
  };
  if constexpr (kLanes == 16) {
    return look_up(0, ranks);
  } else if constexpr (kLanes == 8) {
    const Ints seven = hn::Set(IntTag(), 7);
    return hn::IfThenElse(hn::RebindMask(FloatTag(), ranks > seven), look_up(8, ranks & seven),
                          look_up(0, ranks & seven));
  } else {
    return hn::GatherIndex(FloatTag(), kNf4Levels.data(), ranks);
  }
}

HWY_INLINE void decode_nf4_piece(const std::byte* from, float scale, float* to) {
  const hn::Full128<std::int8_t> tag;
  const auto pairs = load_bytes(tag, from);
  const auto firsts = moved_up<-4>(tag, pairs) & hn::Set(tag, 15);
  const auto seconds = pairs & hn::Set(tag, 15);
  HWY_ALIGN std::int8_t ranks[kPiece];
  hn::Store(hn::InterleaveLower(tag, firsts, seconds), tag, ranks);
  hn::Store(hn::InterleaveUpper(tag, firsts, seconds), tag, ranks + kPiece / 2);
  spill(ranks);
  unrolled<kPiece, kLanes>([&](int at) GRAFT_LAMBDA {
    store(splat(scale) * nf4_levels(widen(ranks + at)), f32_row(to), at);
  });
}

// What a stretch writes beyond its end, the next one replaces.
template <DType Type>
HWY_NOINLINE void decode_stretches(const Matrix from, const Matrix to) {
  constexpr Index kPerByte = block_values(Type);
  const Index ahead = 16 * storage_bytes(Type, from.row_stride);
  ensure(from.scales != nullptr, "FP8 and NF4 weights to come with their scales");
  for (Index row = 0; row < from.rows; ++row) {
    // Tiles hold whole bytes, so only a row can start in the middle of one.
    const Index early = from.position(row) % kPerByte;
    const Index start = from.position(row) - early;
    float* out = to.floats(row) - early;
    for (Stretches stretch(*from.scales, start, early + from.cols); stretch.next();) {
      const float scale = stretch.scale();
      for (Index at = stretch.first(); at < stretch.end(); at += kPiece) {
        const std::byte* codes = from.data + (start + at) / kPerByte;
        prefetch_block(*codes, ahead);
        std::byte padded[kPiece];
        if (stretch.end() - at < kPiece) {
          std::memset(padded, 0, sizeof padded);
          std::memcpy(padded, codes, storage_bytes(Type, stretch.end() - at));
          codes = padded;
        }
        if constexpr (Type == DType::FP8) {
          decode_fp8_piece(codes, scale, out + at);
        } else {
          decode_nf4_piece(codes, scale, out + at);
        }
      }
    }
  }
}

void decode(const Matrix& from, const Matrix& to) {
  if (from.size() == 0) return;
  if (from.type == DType::FP8) return decode_stretches<DType::FP8>(from, to);
  if (from.type == DType::NF4) return decode_stretches<DType::NF4>(from, to);
  blocks::with_layout(
      from.type, [&]<class Block>(blocks::Tag<Block> /*tag*/) { decode_blocks<Block>(from, to); });
}

void round_to_int8(const Matrix& a, Index group, const Int8Rows& to) {
  for (Index at = 0; at < a.size(); at += kPiece) {
    const Row piece = row_of(a, at / a.cols, at % a.cols);
    // Without their sign, floats order as their bits do, with infinity and NaN last.
    Ints magnitudes = hn::Zero(IntTag());
    for (Index i = 0; i < kPiece; i += kLanes) {
      magnitudes = hn::Max(magnitudes, hn::BitCast(IntTag(), hn::Abs(load(piece, i))));
    }
    const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(IntTag(), magnitudes)));
    // A scale that is not finite makes NaN of its zeros, and so of the whole row of the product.
    const bool usable = largest > 1e-36F && largest <= std::numeric_limits<float>::max();
    const float scale = largest / 127;
    for (Index first = 0; first < kPiece; first += group) {
      Ints sums = hn::Zero(IntTag());
      for (Index i = first; i < first + group; i += kLanes) {
        const Ints codes =
            hn::NearestInt(usable ? load(piece, i) * splat(127 / largest) : splat(0));
        const hn::Rebind<std::int8_t, IntTag> bytes;
        hn::StoreU(hn::DemoteTo(bytes, codes), bytes, to.codes + at + i);
        sums += codes;
      }
      to.scales[(at + first) / group] = scale;
      to.sums[(at + first) / group] = scale * sum_of(hn::ConvertTo(FloatTag(), sums));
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

/// One dot product, summed over blocks.
template <class Block>
class Int8Dot {
 public:
  HWY_INLINE Int8Dot()
      : sums_{hn::Zero(NarrowTag()), hn::Zero(NarrowTag())}, shifted_(hn::Zero(GroupTag())) {}

  // Ranks stand in for codes where they can, and `kLeast` times the activations' sum makes up.
  HWY_INLINE void add(const Block& block, const std::int8_t* codes, const float* scales,
                      const float* sums) {
    Factors<Block> factors(block);
    unrolled<Block::kGroups, hn::MaxLanes(GroupTag())>([&](int at) GRAFT_LAMBDA {
      const auto scale = hn::LoadU(GroupTag(), factors.scales + at);
      if constexpr (kCountsRanks<Block>) {
        const auto shift = Block::kShifted ? hn::LoadU(GroupTag(), factors.shifts + at) : scale;
        shifted_ = hn::MulAdd(shift, hn::LoadU(GroupTag(), sums + at), shifted_);
      }
      hn::StoreU(scale * hn::LoadU(GroupTag(), scales + at), GroupTag(), factors.scales + at);
    });
    if constexpr (Block::kGroups > 1) spill(factors.scales);
    unrolled<Block::kValues, kByteLanes>([&](auto at) GRAFT_LAMBDA {
      Codes weights;
      if constexpr (kCountsRanks<Block>) {
        weights = hn::BitCast(CodeTag(), load_ranks<at>(block));
      } else {
        weights = load_codes<at>(block);
      }
      const float* factor = factors.scales + at / Block::kGroup;
      NarrowFloats scale = hn::Set(NarrowTag(), factor[0]);
      if constexpr (Block::kGroup < kByteLanes) {
        scale = hn::ConcatUpperLower(NarrowTag(), hn::Set(NarrowTag(), factor[1]), scale);
      }
      NarrowFloats& sum = sums_[at / kByteLanes % 2];
      sum = hn::MulAdd(
          scale, sums_of_four<kCountsRanks<Block>>(weights, hn::LoadU(CodeTag(), codes + at)), sum);
    });
  }

  HWY_INLINE float total() const {
    const float shifted = hn::GetLane(hn::SumOfLanes(GroupTag(), shifted_));
    return hn::GetLane(hn::SumOfLanes(NarrowTag(), sums_[0] + sums_[1])) +
           (Block::kShifted ? 1 : Block::kLeast) * shifted;
  }

 private:
  using GroupTag = hn::CappedTag<float, std::min(Block::kGroups, kNarrowLanes)>;

  /// Two, so that one multiply-add need not wait for the last.
  NarrowFloats sums_[2];
  hn::Vec<GroupTag> shifted_;
};

template <class Block>
HWY_NOINLINE void add_int8_dots_from(const Int8Rows a, const Matrix b, const Matrix sums) {
  // The hardware stops prefetching at the end of each page.
  constexpr Index kBytesAhead = 2048;
  const Index count = a.depth / Block::kValues;
  for (Index col = 0; col < sums.cols; ++col) {
    const Block* column =
        reinterpret_cast<const Block*>(b.data) + b.position(0, col) / Block::kValues;
    for (Index row = 0; row < a.rows; ++row) {
      Int8Dot<Block> dot;
      for (Index i = 0, at = row * count; i < count; ++i, ++at) {
        prefetch_block(column[i], kBytesAhead);
        dot.add(column[i], a.codes + at * Block::kValues, a.scales + at * Block::kGroups,
                a.sums + at * Block::kGroups);
      }
      sums.floats(row)[col] += dot.total();
    }
  }
}

void add_int8_dots(const Int8Rows& a, const Matrix& b, const Matrix& sums) {
  blocks::with_layout(b.type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
    add_int8_dots_from<Block>(a, b, sums);
  });
}

QuantizedKernels make_quantized_kernels() { return {decode, round_to_int8, add_int8_dots}; }

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

QuantizedKernels quantized_kernels(Isa isa) {
  return GRAFT_BUILD_FOR(isa, make_quantized_kernels)();
}

}  // namespace graft::cpu
#endif
