#pragma once

// The layouts of GGUF's blocks. Each is cut into groups of `kGroup` values, and in each of them
//
//   value(i) = scale(group) * code(i) + shift(group)
//
// with codes that fit a signed byte. Types without `kShifted` add nothing. A code is stored as its
// rank, in the bits of `low` and then of `high`.

#include <array>
#include <bit>
#include <cstdint>

#include "platform/error.h"
#include "tensor/dtype.h"

namespace graft::blocks {

template <std::size_t Count>
using Bytes = std::array<std::uint8_t, Count>;

/// An f16 that needs no alignment.
struct Half {
  Bytes<2> bytes;

  static Half of(float value) { return std::bit_cast<Half>(f32_to_f16(value)); }
  constexpr float get() const { return f16_to_f32(bytes[0] | bytes[1] << 8); }
};

/// Fields of `Bits` bits. The lowest bits of `Run` bytes hold `Run` consecutive fields, the next
/// bits of the same bytes the following ones, and so on until those bytes are full.
template <int Count, int Bits, int Run>
struct Fields {
  static constexpr int kBits = Bits;

  Bytes<Count * Bits / 8> bytes;

  static constexpr int byte_of(int i) { return i / (Run * 8 / Bits) * Run + i % Run; }
  static constexpr int shift_of(int i) { return i / Run % (8 / Bits) * Bits; }

  constexpr int operator[](int i) const {
    return (bytes[byte_of(i)] >> shift_of(i)) & ((1 << Bits) - 1);
  }
  /// Stores the lowest bits of `value` in a field that is still zero.
  void put(int i, int value) { bytes[byte_of(i)] |= (value & ((1 << Bits) - 1)) << shift_of(i); }
  /// The same for every field, from bit `first_bit` of each value on.
  void put_all(const int* values, int first_bit) {
    for (int run = 0; run < Count; run += Run) {
      for (int i = 0; i < Run; ++i) {
        const int field = (values[run + i] >> first_bit) & ((1 << Bits) - 1);
        bytes[byte_of(run) + i] |= field << shift_of(run);
      }
    }
  }
};

/// Ranks count the codes from `Min` to `Max`, unless the block has `kLevels` to look them up in.
template <DType Type, int Group, int Min, int Max>
struct Layout {
  static constexpr DType kType = Type;
  static constexpr int kValues = block_values(Type);
  static constexpr int kGroup = Group;
  static constexpr int kGroups = kValues / Group;
  static constexpr int kMinCode = Min;
  static constexpr int kMaxCode = Max;
  static constexpr bool kShifted = Min == 0;
};

using Levels = std::array<std::int8_t, 16>;
inline constexpr Levels kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of E2M1.
inline constexpr Levels kFp4Levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct Q8Zero : Layout<DType::Q8_0, 32, -128, 127> {
  Half unit;
  /// Not ranks, but the codes themselves.
  Bytes<32> codes;

  constexpr float scale(int /*group*/) const { return unit.get(); }
};

struct Q4Zero : Layout<DType::Q4_0, 32, -8, 7> {
  Half unit;
  Fields<32, 4, 16> low;

  constexpr float scale(int /*group*/) const { return unit.get(); }
};

struct Q4One : Layout<DType::Q4_1, 32, 0, 15> {
  Half unit;
  Half shift_unit;
  Fields<32, 4, 16> low;

  constexpr float scale(int /*group*/) const { return unit.get(); }
  constexpr float shift(int /*group*/) const { return shift_unit.get(); }
};

struct Q5Zero : Layout<DType::Q5_0, 32, -16, 15> {
  Half unit;
  Fields<32, 1, 1> high;
  Fields<32, 4, 16> low;

  constexpr float scale(int /*group*/) const { return unit.get(); }
};

struct Q5One : Layout<DType::Q5_1, 32, 0, 31> {
  Half unit;
  Half shift_unit;
  Fields<32, 1, 1> high;
  Fields<32, 4, 16> low;

  constexpr float scale(int /*group*/) const { return unit.get(); }
  constexpr float shift(int /*group*/) const { return shift_unit.get(); }
};

// In the blocks of 256 values, a group's scale is a multiple of `unit`. `kMultiples` is the
// multiple furthest from zero: they run from 0 to it or, if it is negative, are signed numbers.

struct Q2K : Layout<DType::Q2_K, 16, 0, 3> {
  static constexpr int kMultiples = 15;

  /// Each group's multiple of `unit`, and then of `shift_unit`.
  Fields<32, 4, 16> multiples;
  Fields<256, 2, 32> low;
  Half unit;
  Half shift_unit;

  constexpr float scale(int group) const {
    return unit.get() * static_cast<float>(multiples[group]);
  }
  constexpr float shift(int group) const {
    return -(shift_unit.get() * static_cast<float>(multiples[kGroups + group]));
  }
  void put_multiple(int group, int multiple) { multiples.put(group, multiple); }
  void put_shift_multiple(int group, int multiple) { multiples.put(kGroups + group, multiple); }
};

struct Q3K : Layout<DType::Q3_K, 16, -4, 3> {
  static constexpr int kMultiples = -32;

  Fields<256, 1, 32> high;
  Fields<256, 2, 32> low;
  Fields<16, 4, 8> low_multiples;
  Fields<16, 2, 4> high_multiples;
  Half unit;

  constexpr float scale(int group) const {
    return unit.get() * static_cast<float>(low_multiples[group] + 16 * high_multiples[group] - 32);
  }
  void put_multiple(int group, int multiple) {
    low_multiples.put(group, multiple + 32);
    high_multiples.put(group, (multiple + 32) >> 4);
  }
};

/// Six-bit multiples for the scales (kind 0) and the shifts (kind 1) of eight groups. The first
/// four groups have a byte each, whose spare bits hold the top of the last four.
struct SixBitPairs {
  Bytes<12> bytes;

  constexpr int get(int kind, int group) const {
    const int own = bytes[4 * kind + group % 4];
    if (group < 4) return own & 63;
    return ((bytes[4 + group] >> (4 * kind)) & 15) + 16 * (own >> 6);
  }
  void put(int kind, int group, int value) {
    bytes[4 * kind + group % 4] |= group < 4 ? value : (value >> 4) << 6;
    if (group >= 4) bytes[4 + group] |= (value & 15) << (4 * kind);
  }
};

template <DType Type, int Max>
struct SixBitLayout : Layout<Type, 32, 0, Max> {
  static constexpr int kMultiples = 63;

  Half unit;
  Half shift_unit;
  SixBitPairs multiples;

  constexpr float scale(int group) const {
    return unit.get() * static_cast<float>(multiples.get(0, group));
  }
  constexpr float shift(int group) const {
    return -(shift_unit.get() * static_cast<float>(multiples.get(1, group)));
  }
  void put_multiple(int group, int multiple) { multiples.put(0, group, multiple); }
  void put_shift_multiple(int group, int multiple) { multiples.put(1, group, multiple); }
};

struct Q4K : SixBitLayout<DType::Q4_K, 15> {
  Fields<256, 4, 32> low;
};

struct Q5K : SixBitLayout<DType::Q5_K, 31> {
  Fields<256, 1, 32> high;
  Fields<256, 4, 32> low;
};

struct Q6K : Layout<DType::Q6_K, 16, -32, 31> {
  static constexpr int kMultiples = -128;

  Fields<256, 4, 64> low;
  Fields<256, 2, 32> high;
  Bytes<16> multiples;
  Half unit;

  constexpr float scale(int group) const {
    return unit.get() * static_cast<float>(static_cast<std::int8_t>(multiples[group]));
  }
  void put_multiple(int group, int multiple) { multiples[group] = multiple; }
};

struct Iq4Nl : Layout<DType::IQ4_NL, 32, -127, 113> {
  static constexpr const Levels& kLevels = kIq4Levels;

  Half unit;
  Fields<32, 4, 16> low;

  constexpr float scale(int /*group*/) const { return unit.get(); }
};

struct Iq4Xs : Layout<DType::IQ4_XS, 32, -127, 113> {
  static constexpr const Levels& kLevels = kIq4Levels;
  static constexpr int kMultiples = -32;

  Half unit;
  Fields<8, 2, 1> high_multiples;
  Fields<8, 4, 1> low_multiples;
  Fields<256, 4, 16> low;

  constexpr float scale(int group) const {
    return unit.get() * static_cast<float>(low_multiples[group] + 16 * high_multiples[group] - 32);
  }
  void put_multiple(int group, int multiple) {
    low_multiples.put(group, multiple + 32);
    high_multiples.put(group, (multiple + 32) >> 4);
  }
};

struct MxFp4 : Layout<DType::MXFP4, 32, -12, 12> {
  static constexpr const Levels& kLevels = kFp4Levels;

  std::uint8_t exponent;
  Fields<32, 4, 16> low;

  /// 2^(exponent - 128). The two smallest are subnormal.
  constexpr float scale(int /*group*/) const {
    return std::bit_cast<float>(exponent < 2 ? 1U << (21 + exponent) : (exponent - 1U) << 23);
  }
};

template <class Block>
concept HasLevels = requires { Block::kLevels; };
template <class Block>
concept HasHighBits = requires(Block block) { block.high; };

template <class Block>
constexpr int code_at(const Block& block, int i) {
  if constexpr (Block::kType == DType::Q8_0) {
    return static_cast<std::int8_t>(block.codes[i]);
  } else if constexpr (HasLevels<Block>) {
    return Block::kLevels[block.low[i]];
  } else if constexpr (HasHighBits<Block>) {
    return Block::kMinCode + block.low[i] + (block.high[i] << decltype(block.low)::kBits);
  } else {
    return Block::kMinCode + block.low[i];
  }
}

template <class Block>
struct Tag {
  static_assert(sizeof(Block) == block_size(Block::kType).bytes && alignof(Block) == 1);
};

/// Calls `body(Tag<Block>())` with the layout of `type`, which has one. Out of line, it would move
/// what a GPU kernel's `body` refers to from registers to memory.
template <class Body>
[[gnu::always_inline]] constexpr auto visit_layout(DType type, const Body& body) {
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
      return body(Tag<MxFp4>());
  }
}

/// The same, after a check that it has.
template <class Body>
auto with_layout(DType type, const Body& body) {
  ensure(is_quantized(type) && is_self_contained(type),
         "a type whose blocks hold their own scales");
  return visit_layout(type, body);
}

}  // namespace graft::blocks
