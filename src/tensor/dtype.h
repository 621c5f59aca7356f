#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace graft {

/// How a tensor's elements are stored. Fingerprints hash the numbers, so new types go last.
enum class DType : std::uint8_t {
  F32,
  F16,
  BF16,
  // GGUF's blocks, which hold their own scales.
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  // Codes whose scales lie in other tensors: E4M3 bytes, bitsandbytes' pairs of nibbles, and
  // MXFP4 as safetensors hold it, in E2M1 nibbles with the first of each pair low.
  FP8,
  NF4,
  FP4,
};

/// As the enumerator is spelled.
std::string_view dtype_name(DType type);

constexpr bool is_quantized(DType type) { return type > DType::BF16; }

/// Whether the stored bytes alone give the values.
constexpr bool is_self_contained(DType type) { return type < DType::FP8; }

struct BlockSize {
  std::int64_t values;
  std::int64_t bytes;
};

/// The fewest values that fill whole bytes of their own.
constexpr BlockSize block_size(DType type) {
  switch (type) {
    case DType::F32:
      return {1, 4};
    case DType::F16:
    case DType::BF16:
      return {1, 2};
    case DType::Q8_0:
      return {32, 34};
    case DType::Q4_0:
    case DType::IQ4_NL:
      return {32, 18};
    case DType::Q4_1:
      return {32, 20};
    case DType::Q5_0:
      return {32, 22};
    case DType::Q5_1:
      return {32, 24};
    case DType::Q2_K:
      return {256, 84};
    case DType::Q3_K:
      return {256, 110};
    case DType::Q4_K:
      return {256, 144};
    case DType::Q5_K:
      return {256, 176};
    case DType::Q6_K:
      return {256, 210};
    case DType::IQ4_XS:
      return {256, 136};
    case DType::MXFP4:
      return {32, 17};
    case DType::FP8:
      return {1, 1};
    case DType::NF4:
    case DType::FP4:
      break;
  }
  return {2, 1};
}

constexpr std::int64_t block_values(DType type) { return block_size(type).values; }

/// The size of `elements` consecutive values of a float type.
constexpr std::int64_t float_bytes(DType type, std::int64_t elements) {
  return elements * (type == DType::F32 ? 4 : 2);
}

/// The size of `elements` consecutive values, rounded up to whole blocks.
constexpr std::int64_t storage_bytes(DType type, std::int64_t elements) {
  if (!is_quantized(type)) return float_bytes(type, elements);
  const BlockSize block = block_size(type);
  return (elements + block.values - 1) / block.values * block.bytes;
}

constexpr float bf16_to_f32(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Rounds to nearest even, and keeps NaN.
inline std::uint16_t f32_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<std::uint16_t>((bits >> 16) | 0x40);
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

constexpr float f16_to_f32(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits & 0x8000U} << 16;
  const std::uint32_t rest = std::uint32_t{bits & 0x7fffU} << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest);
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const float magnitude = std::bit_cast<float>(rest) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(magnitude));
}

/// Rounds to nearest even; overflows to infinity.
std::uint16_t f32_to_f16(float value);

/// Plain-loop conversions of whole blocks of a self-contained type. The stored side needs no
/// alignment. Quantising a value that is not finite, or too large for the type, is an InputError.
void decode_values(DType type, const std::byte* stored, std::span<float> values);
void encode_values(DType type, std::span<const float> values, std::byte* stored);

}  // namespace graft
