#include "tensor/stored_tensor.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/random.h"
#include "tensor/scales.h"

namespace graft {
namespace {

// Small enough that no code, exponent or f16 scale is NaN.
std::vector<std::byte> random_bytes(Index count) {
  Random random(count);
  std::vector<std::byte> bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.below(124));
  return bytes;
}

StoredTensor with_scales(DType type, Shape shape, std::span<const std::byte> codes,
                         const Scales& scales) {
  const std::size_t size = storage_bytes(type, element_count(shape));
  return {type, std::move(shape), codes.first(size), std::make_shared<Scales>(scales)};
}

TEST(StoredTensor, RowsOfRowsHaveTheValuesOfTheWhole) {
  const std::vector<std::byte> codes = random_bytes(1000);
  const std::vector<std::byte> factors = random_bytes(200);
  const std::vector<StoredTensor> tensors = {
      {DType::BF16, {2, 3, 7}, std::span(codes).first(84)},
      {DType::Q8_0, {2, 3, 32}, std::span(codes).first(204)},
      with_scales(DType::FP8, {6, 7}, codes,
                  {.row_length = 7, .tile_rows = 4, .tile_cols = 3, .factors = factors.data()}),
      // Every other row starts in the middle of a byte.
      with_scales(DType::NF4, {2, 3, 7}, codes,
                  {.row_length = 42, .tile_cols = 4, .factors = factors.data()}),
      with_scales(DType::FP4, {2, 3, 64}, codes,
                  {.row_length = 64, .tile_cols = kFp4Tile, .exponents = factors.data()})};
  for (const StoredTensor& whole : tensors) {
    SCOPED_TRACE(dtype_name(whole.type));
    const std::vector<float> values = whole.to_f32();
    const Index cols = whole.row_length();
    for (Index outer = 0; outer < 3; ++outer) {
      for (Index inner = 0; inner < 3; ++inner) {
        const StoredTensor rows = whole.row_range(outer, 4).row_range(inner, 2);
        const auto start = values.begin() + (outer + inner) * cols;
        EXPECT_EQ(rows.shape, (Shape{2, cols}));
        EXPECT_EQ(rows.to_f32(), std::vector(start, start + 2 * cols));
      }
    }
  }
}

TEST(StoredTensor, Fp4HasItsFirstCodeLowAndAPowerOfTwoForEachTile) {
  const std::vector<std::byte> codes(16, std::byte{0xf1});
  for (int exponent = 0; exponent < 256; ++exponent) {
    const auto byte = static_cast<std::byte>(exponent);
    const std::vector<float> values =
        with_scales(DType::FP4, {1, 32}, codes,
                    {.row_length = 32, .tile_cols = 32, .exponents = &byte})
            .to_f32();
    if (exponent == 255) {
      EXPECT_TRUE(std::isnan(values[0]));
    } else {
      EXPECT_EQ(values[30], std::ldexp(0.5F, exponent - 127));
      EXPECT_EQ(values[31], std::ldexp(-6.0F, exponent - 127));
    }
  }
}

TEST(StoredTensor, Fp4KeepsItsValuesAsGgufBlocks) {
  const std::vector<std::byte> codes = random_bytes(192);
  const std::vector<std::byte> exponents = random_bytes(12);
  const StoredTensor whole =
      with_scales(DType::FP4, {6, 64}, codes,
                  {.row_length = 64, .tile_cols = kFp4Tile, .exponents = exponents.data()});
  EXPECT_EQ(total_bytes(whole.row_range(3, 3)), 6 * 17);
  std::vector<std::byte> blocks(storage_bytes(DType::MXFP4, 128));
  repack_as_mxfp4(whole.row_range(3, 3), 1, 2, blocks.data());
  EXPECT_EQ((StoredTensor{DType::MXFP4, {2, 64}, blocks}.to_f32()), whole.row_range(4, 2).to_f32());
}

}  // namespace
}  // namespace graft
