#pragma once

// The layouts of GGUF's blocks. Each is cut into groups of `kGroup` values, and in each of them
//
//   value(i) = scale(group) * code(i) + shift(group)
//
// with codes that fit a signed byte. Types without `kShifted` add nothing.

#include <array>
#include <bit>
#include <cstdint>

#include "base/error.h"
#include "tensor/dtype.h"

namespace graft::blocks {

template <std::size_t Count>
using Bytes = std::array<std::uint8_t, Count>;

/// An f16 that needs no alignment.
struct Half {
  Bytes<2> bytes;

  static Half of(float value) { return std::bit_cast<Half>(f32_to_f16(value)); }
  float get() const { return f16_to_f32(std::bit_cast<std::uint16_t>(bytes)); }
};

/// Fields of `Bits` bits. The lowest bits of `Run` bytes hold `Run` consecutive fields, the next
/// bits of the same bytes the following ones, and so on until those bytes are full.
template <int Count, int Bits, int Run>
struct Fields {
  Bytes<Count * Bits / 8> bytes;

  static constexpr int byte_of(int i) { return i / (Run * 8 / Bits) * Run + i % Run; }
  static constexpr int shift_of(int i) { return i / Run % (8 / Bits) * Bits; }

  int operator[](int i) const { return (bytes[byte_of(i)] >> shift_of(i)) & ((1 << Bits) - 1); }
  /// Stores the lowest bits of `value` in a field that is still zero.
  void put(int i, int value) { bytes[byte_of(i)] |= (value & ((1 << Bits) - 1)) << shift_of(i); }
};

template <DType Type, int Group, bool Shifted>
struct Layout {
  static constexpr DType kType = Type;
  static constexpr int kValues = block_values(Type);
  static constexpr int kGroup = Group;
  static constexpr int kGroups = kValues / Group;
  static constexpr bool kShifted = Shifted;
};

using Levels = std::array<std::int8_t, 16>;
inline constexpr Levels kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of E2M1.
inline constexpr Levels kFp4Levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct Q8Zero : Layout<DType::Q8_0, 32, false> {
  Half unit;
  Bytes<32> low;

  int code(int i) const { return static_cast<std::int8_t>(low[i]); }
  float scale(int /*group*/) const { return unit.get(); }
};

struct Q4Zero : Layout<DType::Q4_0, 32, false> {
  Half unit;
  Fields<32, 4, 16> low;

  int code(int i) const { return low[i] - 8; }
  float scale(int /*group*/) const { return unit.get(); }
};

struct Q4One : Layout<DType::Q4_1, 32, true> {
  Half unit;
  Half shift_unit;
  Fields<32, 4, 16> low;

  int code(int i) const { return low[i]; }
  float scale(int /*group*/) const { return unit.get(); }
  float shift(int /*group*/) const { return shift_unit.get(); }
};

struct Q5Zero : Layout<DType::Q5_0, 32, false> {
  Half unit;
  Fields<32, 1, 1> high;
  Fields<32, 4, 16> low;

  int code(int i) const { return low[i] + 16 * high[i] - 16; }
  float scale(int /*group*/) const { return unit.get(); }
};

struct Q5One : Layout<DType::Q5_1, 32, true> {
  Half unit;
  Half shift_unit;
  Fields<32, 1, 1> high;
  Fields<32, 4, 16> low;

  int code(int i) const { return low[i] + 16 * high[i]; }
  float scale(int /*group*/) const { return unit.get(); }
  float shift(int /*group*/) const { return shift_unit.get(); }
};

struct Q2K : Layout<DType::Q2_K, 16, true> {
  /// Each group's multiple of `unit`, and then of `shift_unit`.
  Fields<32, 4, 16> multiples;
  Fields<256, 2, 32> low;
  Half unit;
  Half shift_unit;

  int code(int i) const { return low[i]; }
  float scale(int group) const { return unit.get() * static_cast<float>(multiples[group]); }
  float shift(int group) const {
    return -(shift_unit.get() * static_cast<float>(multiples[kGroups + group]));
  }
};

struct Q3K : Layout<DType::Q3_K, 16, false> {
  Fields<256, 1, 32> high;
  Fields<256, 2, 32> low;
  Fields<16, 4, 8> low_multiples;
  Fields<16, 2, 4> high_multiples;
  Half unit;

  int code(int i) const { return low[i] + 4 * high[i] - 4; }
  float scale(int group) const {
    return unit.get() * static_cast<float>(low_multiples[group] + 16 * high_multiples[group] - 32);
  }
};

/// Six-bit multiples for the scales (kind 0) and the shifts (kind 1) of eight groups. The first
/// four groups have a byte each, whose spare bits hold the top of the last four.
struct SixBitPairs {
  Bytes<12> bytes;

  int get(int kind, int group) const {
    const int own = bytes[4 * kind + group % 4];
    if (group < 4) return own & 63;
    return ((bytes[4 + group] >> (4 * kind)) & 15) + 16 * (own >> 6);
  }
  void put(int kind, int group, int value) {
    bytes[4 * kind + group % 4] |= group < 4 ? value : (value >> 4) << 6;
    if (group >= 4) bytes[4 + group] |= (value & 15) << (4 * kind);
  }
};

template <DType Type>
struct SixBitLayout : Layout<Type, 32, true> {
  Half unit;
  Half shift_unit;
  SixBitPairs multiples;

  float scale(int group) const { return unit.get() * static_cast<float>(multiples.get(0, group)); }
  float shift(int group) const {
    return -(shift_unit.get() * static_cast<float>(multiples.get(1, group)));
  }
};

struct Q4K : SixBitLayout<DType::Q4_K> {
  Fields<256, 4, 32> low;

  int code(int i) const { return low[i]; }
};

struct Q5K : SixBitLayout<DType::Q5_K> {
  Fields<256, 1, 32> high;
  Fields<256, 4, 32> low;

  int code(int i) const { return low[i] + 16 * high[i]; }
};

struct Q6K : Layout<DType::Q6_K, 16, false> {
  Fields<256, 4, 64> low;
  Fields<256, 2, 32> high;
  Bytes<16> multiples;
  Half unit;

  int code(int i) const { return low[i] + 16 * high[i] - 32; }
  float scale(int group) const {
    return unit.get() * static_cast<float>(static_cast<std::int8_t>(multiples[group]));
  }
};

struct Iq4Nl : Layout<DType::IQ4_NL, 32, false> {
  Half unit;
  Fields<32, 4, 16> low;

  int code(int i) const { return kIq4Levels[low[i]]; }
  float scale(int /*group*/) const { return unit.get(); }
};

struct Iq4Xs : Layout<DType::IQ4_XS, 32, false> {
  Half unit;
  Fields<8, 2, 1> high_multiples;
  Fields<8, 4, 1> low_multiples;
  Fields<256, 4, 16> low;

  int code(int i) const { return kIq4Levels[low[i]]; }
  float scale(int group) const {
    return unit.get() * static_cast<float>(low_multiples[group] + 16 * high_multiples[group] - 32);
  }
};

struct MxFp4 : Layout<DType::MXFP4, 32, false> {
  std::uint8_t exponent;
  Fields<32, 4, 16> low;

  int code(int i) const { return kFp4Levels[low[i]]; }
  /// 2^(exponent - 128). The two smallest are subnormal.
  float scale(int /*group*/) const {
    return std::bit_cast<float>(exponent < 2 ? 1U << (21 + exponent) : (exponent - 1U) << 23);
  }
};

template <class Block>
struct Tag {
  static_assert(sizeof(Block) == block_size(Block::kType).bytes && alignof(Block) == 1);
};

/// Calls `body(Tag<Block>())` with the layout of `type`.
template <class Body>
auto with_layout(DType type, const Body& body) {
  switch (type) {
    case DType::Q8_0:
      return body(Tag<Q8Zero>());
    case DType::Q4_0:
      return body(Tag<Q4Zero>());
    case DType::Q4_1:
      return body(Tag<Q4One>());
    case DType::Q5_0:
      return body(Tag<Q5Zero>());
    case DType::Q5_1:
      return body(Tag<Q5One>());
    case DType::Q2_K:
      return body(Tag<Q2K>());
    case DType::Q3_K:
      return body(Tag<Q3K>());
    case DType::Q4_K:
      return body(Tag<Q4K>());
    case DType::Q5_K:
      return body(Tag<Q5K>());
    case DType::Q6_K:
      return body(Tag<Q6K>());
    case DType::IQ4_NL:
      return body(Tag<Iq4Nl>());
    case DType::IQ4_XS:
      return body(Tag<Iq4Xs>());
    default:
      ensure(type == DType::MXFP4, "a type whose blocks hold their own scales");
      return body(Tag<MxFp4>());
  }
}

}  // namespace graft::blocks
