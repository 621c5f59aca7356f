#include "tensor/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/random.h"
#include "graft/error.h"
#include "tensor/scales.h"

namespace graft {
namespace {

std::vector<float> random_values(Index count) {
  Random random(1);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(2 * random.uniform() - 1);
  return values;
}

TEST(Quantize, RowsThatDoNotFitFallBackAsInLlamaCpp) {
  for (const auto& [wanted, instead] : {std::pair{DType::Q2_K, DType::Q4_0},
                                        {DType::Q3_K, DType::Q4_0},
                                        {DType::Q4_K, DType::Q5_0},
                                        {DType::Q5_K, DType::Q5_1},
                                        {DType::Q6_K, DType::Q8_0},
                                        {DType::IQ4_XS, DType::IQ4_NL},
                                        {DType::Q8_0, DType::Q8_0}}) {
    EXPECT_EQ(fitting_type(wanted, 1536), wanted);
    EXPECT_EQ(fitting_type(wanted, 576), instead);
    EXPECT_EQ(fitting_type(wanted, 54), DType::F16);
  }
  for (const DType any : {DType::F32, DType::BF16, DType::NF4})
    EXPECT_EQ(fitting_type(any, 83), any);
}

TEST(Quantize, GivesTheSameBytesOnAnyNumberOfThreads) {
  const std::vector<float> values = random_values(Index{37} * 768);
  std::vector<std::byte> expected(storage_bytes(DType::Q4_K, std::ssize(values)));
  encode_values(DType::Q4_K, values, expected.data());
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    const QuantizedTensor result = quantize(StoredTensor::of(values, {37, 768}), DType::Q4_K, pool);
    EXPECT_TRUE(std::ranges::equal(result.tensor.bytes, expected));
  }
}

TEST(Quantize, Nf4RowsStartAnywhereInABlockOrAByte) {
  constexpr Index kRows = 101;
  constexpr Index kCols = 83;
  const std::vector<float> values = random_values(kRows * kCols);
  ThreadPool pool(1);
  const auto [tensor, storage] =
      quantize(StoredTensor::of(values, {kRows, kCols}), DType::NF4, pool);
  EXPECT_FALSE(tensor.self_contained());
  EXPECT_EQ(total_bytes(tensor), 4192 + 131 * 4);
  std::vector<float> row(kCols);
  for (Index i = 0; i < kRows; ++i) {
    tensor.decode_rows(i, row);
    // Half of the widest gap between two levels.
    for (Index j = 0; j < kCols; ++j) ASSERT_NEAR(row[j], values[i * kCols + j], 0.152);
  }
  EXPECT_THROW(tensor.decode_rows(kRows, row), Error);
  EXPECT_THROW(tensor.decode_rows(0, std::span(row).first(5)), Error);
}

}  // namespace
}  // namespace graft
