#include "tensor/dtype.h"

#include <array>
#include <cmath>
#include <cstring>

#include "tensor/decode.h"
#include "tensor/encode.h"

namespace graft {

std::string_view dtype_name(DType type) {
  static constexpr std::array<std::string_view, 19> kNames = {
      "F32",  "F16",  "BF16", "Q8_0",   "Q4_0",   "Q4_1",  "Q5_0", "Q5_1", "Q2_K", "Q3_K",
      "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "FP8",  "NF4",  "FP4"};
  return kNames.at(static_cast<std::size_t>(type));
}

std::uint16_t f32_to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  std::uint32_t rest = 0;
  if (std::isnan(value)) {
    rest = 0x7e00;
  } else if (magnitude >= 65520.0F) {
    rest = 0x7c00;
  } else if (magnitude < 0x1p-14F) {
    rest = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    const std::uint32_t rebiased = (bits & 0x7fffffff) - (112U << 23);
    rest = (rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(sign | rest);
}

namespace {

template <float (*Widen)(std::uint16_t)>
void decode_halves(const std::byte* stored, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, stored + i * sizeof bits, sizeof bits);
    values[i] = Widen(bits);
  }
}

template <std::uint16_t (*Narrow)(float)>
void encode_halves(std::span<const float> values, std::byte* stored) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint16_t bits = Narrow(values[i]);
    std::memcpy(stored + i * sizeof bits, &bits, sizeof bits);
  }
}

}  // namespace

void decode_values(DType type, const std::byte* stored, std::span<float> values) {
  if (values.empty()) return;
  if (is_quantized(type)) return decode_blocks(type, stored, values);
  if (type == DType::F16) return decode_halves<f16_to_f32>(stored, values);
  if (type == DType::BF16) return decode_halves<bf16_to_f32>(stored, values);
  std::memcpy(values.data(), stored, values.size_bytes());
}

void encode_values(DType type, std::span<const float> values, std::byte* stored) {
  if (values.empty()) return;
  if (is_quantized(type)) return encode_blocks(type, values, stored);
  if (type == DType::F16) return encode_halves<f32_to_f16>(values, stored);
  if (type == DType::BF16) return encode_halves<f32_to_bf16>(values, stored);
  std::memcpy(stored, values.data(), values.size_bytes());
}

}  // namespace graft
