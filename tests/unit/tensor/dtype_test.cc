#include "tensor/dtype.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

namespace graft {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A 16-bit float format, with its values worked out from the definition.
struct Format {
  int fraction_bits;
  int bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  double value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
};

constexpr std::array kFormats = {Format{10, 15, f16_to_f32, f32_to_f16},
                                 Format{7, 127, bf16_to_f32, f32_to_bf16}};

TEST(DType, EveryFiniteValueConvertsExactly) {
  for (const Format& format : kFormats) {
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto value = static_cast<float>(format.value(bits));
      ASSERT_EQ(format.widen(bits), value);
      ASSERT_EQ(format.widen(bits | 0x8000), -value);
      ASSERT_EQ(format.narrow(value), bits);
      ASSERT_EQ(format.narrow(-value), bits | 0x8000);
    }
  }
}

TEST(DType, EveryMidpointRoundsToEvenAndItsNeighboursToNearest) {
  for (const Format& format : kFormats) {
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto middle = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      ASSERT_EQ(format.narrow(middle), bits + bits % 2);
      ASSERT_EQ(format.narrow(std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(format.narrow(std::nextafter(middle, kInfinity)), bits + 1);
    }
  }
}

TEST(DType, InfinityAndNanSurvive) {
  for (const Format& format : kFormats) {
    EXPECT_EQ(format.narrow(kInfinity), format.infinity());
    EXPECT_EQ(format.widen(format.narrow(-kInfinity)), -kInfinity);
    for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
      EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(nan)))));
    }
  }
}

TEST(DType, StoredValuesNeedNoAlignment) {
  const std::array values = {1.5F, -3.0F, 0.25F};
  for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
    alignas(4) std::array<std::byte, 14> stored{};
    std::array<float, 3> decoded{};
    encode_values(type, values, &stored[1]);
    decode_values(type, &stored[1], decoded);
    EXPECT_EQ(decoded, values);
    EXPECT_EQ(stored.at(1 + storage_bytes(type, 3)), std::byte{0});
  }
}

}  // namespace
}  // namespace graft
