#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/quantized.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/blocks-inl.h"
#include "backend/cpu/kernels/int8-inl.h"
#include "tensor/scales.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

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
      prefetch_ahead<sizeof(Block)>(block, ahead);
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

HWY_INLINE Floats levels_of(const std::array<float, 16>& levels, Ints ranks) {
  const auto look_up = [&](Index first, Ints indices) GRAFT_LAMBDA {
    return hn::TableLookupLanes(load(f32_row(levels.data()), first),
                                hn::IndicesFromVec(FloatTag(), indices));
  };
  if constexpr (kLanes == 16) {
    return look_up(0, ranks);
  } else if constexpr (kLanes == 8) {
    const Ints seven = hn::Set(IntTag(), 7);
    return hn::IfThenElse(hn::RebindMask(FloatTag(), ranks > seven), look_up(8, ranks & seven),
                          look_up(0, ranks & seven));
  } else {
    return hn::GatherIndex(FloatTag(), levels.data(), ranks);
  }
}

template <DType Type>
HWY_INLINE void decode_nibbles_piece(const std::byte* from, float scale, float* to) {
  const hn::Full128<std::int8_t> tag;
  const auto pairs = load_bytes(tag, from);
  const auto high = moved_up<-4>(tag, pairs) & hn::Set(tag, 15);
  const auto low = pairs & hn::Set(tag, 15);
  constexpr bool kIsNf4 = Type == DType::NF4;
  const auto firsts = kIsNf4 ? high : low;
  const auto seconds = kIsNf4 ? low : high;
  HWY_ALIGN std::int8_t ranks[kPiece];
  hn::Store(hn::InterleaveLower(tag, firsts, seconds), tag, ranks);
  hn::Store(hn::InterleaveUpper(tag, firsts, seconds), tag, ranks + kPiece / 2);
  spill(ranks);
  unrolled<kPiece, kLanes>([&](int at) GRAFT_LAMBDA {
    store(splat(scale) * levels_of(kIsNf4 ? kNf4Levels : kFp4Levels, widen(ranks + at)),
          f32_row(to), at);
  });
}

// Its rows are whole tiles, so it is read like blocks, without the search for stretches.
HWY_NOINLINE void decode_fp4(const Matrix from, const Matrix to) {
  static_assert(kFp4Tile == kPiece);
  ensure(from.scales != nullptr, "weights to come with their scales");
  const std::byte* exponents = from.scales->exponents + from.scales->origin / kPiece;
  const Index ahead = 16 * storage_bytes(DType::FP4, from.row_stride);
  for (Index row = 0; row < from.rows; ++row) {
    const Index position = from.position(row);
    float* out = to.floats(row);
    Index tile = position / kPiece;
    prefetch_ahead<1>(exponents + tile, ahead / (kPiece / 2));
    for (Index col = -(position % kPiece); col < from.cols; col += kPiece, ++tile) {
      const std::byte* codes = from.data + tile * (kPiece / 2);
      prefetch_ahead<1>(codes, ahead);
      decode_nibbles_piece<DType::FP4>(codes, e8m0_to_f32(exponents[tile]), out + col);
    }
  }
}

// What a stretch writes beyond its end, the next one replaces.
template <DType Type>
HWY_NOINLINE void decode_stretches(const Matrix from, const Matrix to) {
  constexpr Index kPerByte = block_values(Type);
  const Index ahead = 16 * storage_bytes(Type, from.row_stride);
  ensure(from.scales != nullptr, "weights to come with their scales");
  for (Index row = 0; row < from.rows; ++row) {
    // Tiles hold whole bytes, so only a row can start in the middle of one.
    const Index early = from.position(row) % kPerByte;
    const Index start = from.position(row) - early;
    float* out = to.floats(row) - early;
    for (Stretches stretch(*from.scales, start, early + from.cols); stretch.next();) {
      const float scale = stretch.scale();
      for (Index at = stretch.first(); at < stretch.end(); at += kPiece) {
        const std::byte* codes = from.data + (start + at) / kPerByte;
        prefetch_ahead<kPiece>(codes, ahead);
        std::byte padded[kPiece];
        if (stretch.end() - at < kPiece) {
          std::memset(padded, 0, sizeof padded);
          std::memcpy(padded, codes, storage_bytes(Type, stretch.end() - at));
          codes = padded;
        }
        if constexpr (Type == DType::FP8) {
          decode_fp8_piece(codes, scale, out + at);
        } else {
          decode_nibbles_piece<Type>(codes, scale, out + at);
        }
      }
    }
  }
}

void decode(const Matrix& from, const Matrix& to) {
  if (from.size() == 0) return;
  if (from.type == DType::FP8) return decode_stretches<DType::FP8>(from, to);
  if (from.type == DType::NF4) return decode_stretches<DType::NF4>(from, to);
  if (from.type == DType::FP4) return decode_fp4(from, to);
  blocks::with_layout(
      from.type, [&]<class Block>(blocks::Tag<Block> /*tag*/) { decode_blocks<Block>(from, to); });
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
