// Vectors of f32 that load from and store to any element type. Included once per instruction set.
#if defined(GRAFT_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_VECTORS_INL_H
#undef GRAFT_VECTORS_INL_H
#else
#define GRAFT_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <numbers>

#include "backend/cpu/kernels/kernels.h"

// A lambda does not inherit the instruction set of the function around it.
#undef GRAFT_LAMBDA
#define GRAFT_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::RebindToUnsigned<FloatTag>;
using IntTag = hn::RebindToSigned<FloatTag>;
using HalfTag = hn::Rebind<std::uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Bits = hn::Vec<BitsTag>;

inline constexpr Index kLanes = hn::MaxLanes(FloatTag());
/// The width of a GEMM's panels, as the registers allow.
inline constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
inline constexpr Index kLineBytes = 64;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

HWY_INLINE Floats splat(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Bits bits_of(Floats values) { return hn::BitCast(BitsTag(), values); }
HWY_INLINE Floats floats_of(Bits bits) { return hn::BitCast(FloatTag(), bits); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(FloatTag(), values)); }

/// The first and the second bf16 of each word.
HWY_INLINE Floats low_bf16(Floats words) { return floats_of(hn::ShiftLeft<16>(bits_of(words))); }
HWY_INLINE Floats high_bf16(Floats words) {
  return floats_of(bits_of(words) & hn::Set(BitsTag(), 0xffff0000));
}

/// Each word's high half is the nearest bf16, with ties to even and NaN kept. Highway's own
/// narrowing truncates.
HWY_INLINE Floats round_high_half(Floats values) {
  const Bits bits = bits_of(values);
  const Bits odd = hn::ShiftRight<16>(bits) & hn::Set(BitsTag(), 1);
  const Floats rounded = floats_of(bits + odd + hn::Set(BitsTag(), 0x7fff));
  return hn::IfThenElse(hn::IsNaN(values), floats_of(hn::Set(BitsTag(), 0xffff0000)), rounded);
}

HWY_INLINE Floats round_to_bf16(Floats values) { return high_bf16(round_high_half(values)); }

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const std::byte* from) {
  const hn::Repartition<std::uint8_t, Tag> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
}

HWY_INLINE Floats load_f16(const std::byte* from) {
#if HWY_TARGET == HWY_SSSE3
  // Highway's software path takes infinity and NaN for finite numbers.
  const Bits half = hn::PromoteTo(BitsTag(), load_bytes(HalfTag(), from));
  const Floats shifted = floats_of(hn::ShiftRight<4>(hn::ShiftLeft<17>(half)));
  const Floats magnitude = shifted * splat(0x1p112F);
  const Floats special = hn::IfThenElseZero(magnitude >= splat(0x1p16F), hn::Inf(FloatTag()));
  return hn::CopySignToAbs(hn::Or(magnitude, special), floats_of(hn::ShiftLeft<16>(half)));
#else
  return hn::PromoteTo(FloatTag(), load_bytes(hn::Rebind<hwy::float16_t, FloatTag>(), from));
#endif
}

/// The extent of a load or store: a whole vector, or the first lanes with zeros after them.
struct Whole {};
struct Part {
  Index count;
};

HWY_INLINE Floats load(Row row, Index at, Whole /*extent*/ = {}) {
  if (row.type == DType::F32) return load_bytes(FloatTag(), row.data + at * 4);
  if (row.type == DType::F16) return load_f16(row.data + at * 2);
  const Bits half = hn::PromoteTo(BitsTag(), load_bytes(HalfTag(), row.data + at * 2));
  return low_bf16(floats_of(half));
}

HWY_INLINE Floats load(Row row, Index at, Part part) {
  std::byte padded[kLanes * 4] = {};
  std::memcpy(padded, row.data + float_bytes(row.type, at), float_bytes(row.type, part.count));
  return load({padded, row.type}, 0);
}

/// Asks for a line in the second cache, which has room for more requests than the first.
HWY_INLINE void prefetch(const void* here, Index bytes_ahead) {
  // An address beyond the tensor does no harm, but a pointer may not hold one.
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(here) + bytes_ahead;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

/// For rows that follow one another in memory.
HWY_INLINE void read_ahead(Row row, Index at) {
  prefetch(row.data, float_bytes(row.type, at) + 8192);
}

/// To f32 or bf16.
HWY_INLINE void store(Floats values, Row row, Index at, Whole /*extent*/ = {}) {
  if (row.type == DType::F32) {
    hn::StoreU(values, FloatTag(), reinterpret_cast<float*>(row.data) + at);
    return;
  }
  const hn::Repartition<std::uint16_t, FloatTag> halves;
  const auto both = hn::BitCast(halves, round_high_half(values));
  hn::StoreU(hn::LowerHalf(hn::ConcatOdd(halves, both, both)), HalfTag(),
             reinterpret_cast<std::uint16_t*>(row.data) + at);
}

HWY_INLINE void store(Floats values, Row row, Index at, Part part) {
  alignas(float) std::byte padded[kLanes * 4];
  store(values, {padded, row.type}, 0);
  std::memcpy(row.data + float_bytes(row.type, at), padded, float_bytes(row.type, part.count));
}

HWY_INLINE Row f32_row(const void* data) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), DType::F32};
}

/// Replaces the lanes beyond the extent.
HWY_INLINE Floats pad(Floats values, Whole /*extent*/, float /*padding*/) { return values; }
HWY_INLINE Floats pad(Floats values, Part part, float padding) {
  return hn::IfThenElse(hn::FirstN(FloatTag(), part.count), values, splat(padding));
}

/// Calls `body(at, extent)` for each vector of `count` values.
template <class Body>
HWY_INLINE void for_vectors(Index count, const Body& body) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, Whole{});
  if (at < count) body(at, Part{count - at});
}

/// 2^x for x below 127, to 2e-7 of the result, keeping NaN. Below 2^-100 it gives 0, so that later
/// products stay clear of slow subnormal numbers.
HWY_INLINE Floats exp2(Floats x) {
  // Adding this leaves round(x) + 127, the exponent field of 2^round(x), in the lowest bits.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats shifted = x + shifter;
  const Floats fraction = x - (shifted - shifter);
  // A minimax fit on [-0.5, 0.5].
  Floats power = splat(0.00132647273F);
  power = hn::MulAdd(power, fraction, splat(0.00967151305F));
  power = hn::MulAdd(power, fraction, splat(0.0555073375F));
  power = hn::MulAdd(power, fraction, splat(0.240222421F));
  power = hn::MulAdd(power, fraction, splat(0.693146978F));
  power = hn::MulAdd(power, fraction, splat(1));
  const Floats result = power * floats_of(hn::ShiftLeft<23>(bits_of(shifted)));
  return hn::IfThenZeroElse(x < splat(-100), result);
}

/// A function's value and its derivative.
struct Point {
  Floats value;
  Floats slope;
};

HWY_INLINE Point sigmoid(Floats x) {
  const Floats small = exp2(hn::Abs(x) * splat(-kLog2E));
  const Floats larger = splat(1) / (splat(1) + small);
  const Floats smaller = small * larger;
  return {hn::IfThenElse(x < splat(0), smaller, larger), smaller * larger};
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
