// Reads the codes and scales of GGUF's blocks as vectors. Included once per instruction set.
#if defined(GRAFT_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_BLOCKS_INL_H
#undef GRAFT_BLOCKS_INL_H
#else
#define GRAFT_BLOCKS_INL_H
#endif

#include <utility>

#include "backend/cpu/kernels/quantized.h"
#include "backend/cpu/kernels/vectors-inl.h"
#include "tensor/blocks.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

// The layouts interleave runs of 32 values, which leaves wider vectors little to gain.
using ByteTag = hn::CappedTag<std::uint8_t, kPiece>;
using CodeTag = hn::RebindToSigned<ByteTag>;
using PairTag = hn::Repartition<std::uint16_t, ByteTag>;
/// As wide as a vector of bytes.
using NarrowTag = hn::Repartition<float, ByteTag>;
using ByteVector = hn::Vec<ByteTag>;
using Codes = hn::Vec<CodeTag>;
using Ints = hn::Vec<IntTag>;
using NarrowFloats = hn::Vec<NarrowTag>;

inline constexpr int kByteLanes = hn::MaxLanes(ByteTag());
inline constexpr int kNarrowLanes = hn::MaxLanes(NarrowTag());

/// Calls `body(constant)` for each multiple of `Step` below `End`.
template <int End, int Step, int At = 0, class Body>
HWY_INLINE void unrolled(const Body& body) {
  if constexpr (At < End) {
    body(std::integral_constant<int, At>());
    unrolled<End, Step, At + Step>(body);
  }
}

HWY_INLINE Ints widen(const std::int8_t* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<std::int8_t, IntTag>(), from));
}

/// Bits cross over from neighbouring bytes, for the caller to mask.
template <int Up, class Tag>
HWY_INLINE hn::Vec<Tag> moved_up(Tag tag, hn::Vec<Tag> bytes) {
  const auto pairs = hn::BitCast(hn::Repartition<std::uint16_t, Tag>(), bytes);
  if constexpr (Up > 0) return hn::BitCast(tag, hn::ShiftLeft<Up>(pairs));
  if constexpr (Up < 0) return hn::BitCast(tag, hn::ShiftRight<-Up>(pairs));
  return bytes;
}

/// The fields from `First` on, each at bit `Place` of a byte.
template <int First, int Place, int Count, int Width, int Run>
HWY_INLINE ByteVector load_fields(const blocks::Fields<Count, Width, Run>& fields) {
  using Fields = blocks::Fields<Count, Width, Run>;
  const std::uint8_t* from = fields.bytes.data() + Fields::byte_of(First);
  const ByteVector mask = hn::Set(ByteTag(), ((1 << Width) - 1) << Place);
  if constexpr (Run == 1) {
    std::uint8_t bits[8] = {};
    std::memcpy(bits, from, kByteLanes / 8);
    return hn::IfThenElseZero(hn::LoadMaskBits(ByteTag(), bits), mask);
  } else if constexpr (Run < kByteLanes) {
    const hn::Half<ByteTag> half;
    const auto bytes = hn::LoadU(half, from);
    return hn::Combine(ByteTag(), moved_up<-Width>(half, bytes), bytes) & mask;
  } else {
    return moved_up<Place - Fields::shift_of(First)>(ByteTag(), hn::LoadU(ByteTag(), from)) & mask;
  }
}

/// Whether code = rank + kMinCode. Such ranks have at most six bits.
template <class Block>
inline constexpr bool kCountsRanks = Block::kType != DType::Q8_0 && !blocks::HasLevels<Block>;

template <int First, class Block>
HWY_INLINE ByteVector load_ranks(const Block& block) {
  const ByteVector low = load_fields<First, 0>(block.low);
  if constexpr (blocks::HasHighBits<Block>) {
    return low | load_fields<First, decltype(block.low)::kBits>(block.high);
  }
  return low;
}

template <int First, class Block>
HWY_INLINE Codes load_codes(const Block& block) {
  if constexpr (Block::kType == DType::Q8_0) {
    return hn::BitCast(CodeTag(), hn::LoadU(ByteTag(), block.codes.data() + First));
  } else {
    const Codes ranks = hn::BitCast(CodeTag(), load_ranks<First>(block));
    if constexpr (blocks::HasLevels<Block>) {
      return hn::TableLookupBytes(hn::LoadDup128(CodeTag(), Block::kLevels.data()), ranks);
    }
    return ranks + hn::Set(CodeTag(), Block::kMinCode);
  }
}

HWY_INLINE float float_of(blocks::Half half) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return _cvtsh_ss(std::bit_cast<std::uint16_t>(half));
#else
  return half.get();
#endif
}

/// The groups' multiples of the block's unit, and then of its shift unit, a signed byte each.
template <class Block>
HWY_INLINE auto multiples_of(const Block& block) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  const auto join = [](std::uint64_t low, std::uint64_t high) { return low | high << 32; };
  // Takes 32 from each byte. The top bit keeps a borrow from reaching the next.
  const auto centered = [](std::uint64_t bytes) { return (bytes + 96 * kOnes) ^ (128 * kOnes); };
  using Words = std::array<std::uint64_t, 2>;
  if constexpr (Block::kType == DType::Q6_K) {
    return std::bit_cast<Words>(block.multiples);
  } else if constexpr (Block::kType == DType::Q2_K) {
    const auto [first, second] = std::bit_cast<Words>(block.multiples);
    return std::array{first & 15 * kOnes, second & 15 * kOnes, first >> 4 & 15 * kOnes,
                      second >> 4 & 15 * kOnes};
  } else if constexpr (Block::kType == DType::Q3_K) {
    const auto low = std::bit_cast<std::uint64_t>(block.low_multiples);
    const auto bits = std::bit_cast<std::uint32_t>(block.high_multiples);
    const std::uint64_t high = join(bits, bits >> 2);
    return Words{centered((low & 15 * kOnes) | (high << 4 & 48 * kOnes)),
                 centered((low >> 4 & 15 * kOnes) | (high & 48 * kOnes))};
  } else if constexpr (Block::kType == DType::IQ4_XS) {
    std::uint64_t bytes = 0;
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
      const std::uint64_t multiple = block.low_multiples[group] + 16 * block.high_multiples[group];
      bytes |= multiple << 8 * group;
    }
    return std::array{centered(bytes)};
  } else {
    const auto [scales, shifts, rest] =
        std::bit_cast<std::array<std::uint32_t, 3>>(block.multiples);
    const auto eight = [&](std::uint32_t own, std::uint32_t low) {
      return join(own & 0x3f3f3f3f, (low & 0x0f0f0f0f) | (own >> 2 & 0x30303030));
    };
    return Words{eight(scales, rest), eight(shifts, rest >> 4)};
  }
}

/// The scale and the shift of each group of a block.
template <class Block>
struct Factors {
  explicit HWY_INLINE Factors(const Block& block) {
    if constexpr (Block::kType == DType::MXFP4) {
      scales[0] = block.scale(0);
    } else if constexpr (Block::kGroups == 1) {
      scales[0] = float_of(block.unit);
      if constexpr (Block::kShifted) shifts[0] = float_of(block.shift_unit);
    } else {
      const auto words = multiples_of(block);
      const auto* multiples = reinterpret_cast<const std::int8_t*>(words.data());
      multiply(multiples, float_of(block.unit), scales);
      if constexpr (Block::kShifted) {
        multiply(multiples + Block::kGroups, -float_of(block.shift_unit), shifts);
      }
    }
  }

  float scales[Block::kGroups];
  float shifts[Block::kGroups];

 private:
  static HWY_INLINE void multiply(const std::int8_t* multiples, float unit, float* to) {
    unrolled<Block::kGroups, kNarrowLanes>([&](int at) GRAFT_LAMBDA {
      const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, NarrowTag>(), multiples + at);
      const auto whole = hn::PromoteTo(hn::RebindToSigned<NarrowTag>(), bytes);
      hn::StoreU(hn::ConvertTo(NarrowTag(), whole) * hn::Set(NarrowTag(), unit), NarrowTag(),
                 to + at);
    });
  }
};

/// Makes later code load `values` from memory. The compiler would rather shuffle them out of the
/// registers that they came from, and shuffles are what these loops run short of.
template <class Values>
HWY_INLINE void spill(Values& values) {
  asm("" : "+m"(values));
}

template <int Bytes>
HWY_INLINE void prefetch_ahead(const void* here, Index bytes_ahead) {
  unrolled<Bytes, 64>([&](int at) GRAFT_LAMBDA { prefetch(here, bytes_ahead + at); });
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
