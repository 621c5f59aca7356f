#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace graft {

/// How a tensor's elements are stored.
enum class DType : std::uint8_t { F32, F16, BF16 };

/// "F32", "F16" or "BF16", as safetensors spells them.
std::string_view dtype_name(DType type);

/// The size of `elements` consecutive values. Block-quantised types will have no size per element,
/// so nothing asks for one.
constexpr std::int64_t storage_bytes(DType type, std::int64_t elements) {
  return elements * (type == DType::F32 ? 4 : 2);
}

inline float bf16_to_f32(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Rounds to nearest even, and keeps NaN.
inline std::uint16_t f32_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<std::uint16_t>((bits >> 16) | 0x40);
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

float f16_to_f32(std::uint16_t bits);

/// Rounds to nearest even; overflows to infinity.
std::uint16_t f32_to_f16(float value);

/// Plain-loop conversions of consecutive values. The stored side needs no alignment.
void decode_values(DType type, const std::byte* stored, std::span<float> values);
void encode_values(DType type, std::span<const float> values, std::byte* stored);

}  // namespace graft
