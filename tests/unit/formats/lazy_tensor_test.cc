#include "formats/lazy_tensor.h"

#include <gtest/gtest.h>

#include <numeric>

namespace graft {
namespace {

std::vector<float> counted(Index count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

// Every run of rows must be that run of `expected`.
void expect_rows(const LazyTensor& tensor, const std::vector<float>& expected) {
  const Index cols = tensor.cols();
  ASSERT_EQ(element_count(tensor.shape), std::ssize(expected));
  for (Index first = 0; first < tensor.rows(); ++first) {
    for (Index count = 1; first + count <= tensor.rows(); ++count) {
      const auto start = expected.begin() + first * cols;
      const std::vector<float> wanted(start, start + count * cols);
      std::vector<float> values(wanted.size());
      tensor.decode(first, values);
      ASSERT_EQ(values, wanted);
      values.assign(values.size(), -1);
      tensor.encode(first, count, DType::F32, reinterpret_cast<std::byte*>(values.data()));
      ASSERT_EQ(values, wanted);
    }
  }
}

TEST(LazyTensor, TransposesEachMatrixOfThreeAxes) {
  const std::vector<float> values = counted(60);
  const LazyTensor turned = LazyTensor::of(StoredTensor::of(values, {4, 3, 5})).transposed();
  EXPECT_EQ(turned.shape, (Shape{4, 5, 3}));
  std::vector<float> expected;
  expected.reserve(values.size());
  for (Index i = 0; i < 60; ++i) expected.push_back(values[i / 15 * 15 + i % 3 * 5 + i % 15 / 3]);
  expect_rows(turned, expected);
  expect_rows(turned.transposed(), values);
}

TEST(LazyTensor, DecodesEachMatrixOnceToTransposeItRowByRow) {
  const std::vector<float> values = counted(60);
  std::vector<Index> decoded;
  const LazyTensor turned = LazyTensor::of(StoredTensor::of(values, {4, 3, 5}))
                                .changed([&](Index first, std::span<float> rows) {
                                  EXPECT_EQ(rows.size(), 15);
                                  decoded.push_back(first);
                                })
                                .transposed();
  std::vector<float> row(3);
  for (Index i = 0; i < turned.rows(); ++i) turned.decode(i, row);
  EXPECT_EQ(decoded, (std::vector<Index>{0, 3, 6, 9}));
}

TEST(LazyTensor, JoinsPartsOfAnyHeightsAndTypes) {
  const std::vector<float> values = counted(12);
  const StoredTensor whole = StoredTensor::of(values, {6, 2});
  std::vector parts = {LazyTensor::of(whole.row_range(0, 1)), LazyTensor::of(whole.row_range(1, 3)),
                       LazyTensor::of(whole.row_range(4, 2))};
  const LazyTensor alike = LazyTensor::joined(parts, {2, 3, 2});
  EXPECT_TRUE(alike.stored_row);
  expect_rows(alike, values);

  std::vector<std::byte> narrow(8);
  encode_values(DType::BF16, std::span(values).last(4), narrow.data());
  parts.back() = LazyTensor::of({DType::BF16, {2, 2}, narrow});
  expect_rows(LazyTensor::joined(parts, {2, 3, 2}), values);
}

TEST(LazyTensor, PicksRowsAndColumns) {
  const std::vector<float> values = counted(12);
  const LazyTensor whole = LazyTensor::of(StoredTensor::of(values, {2, 2, 3}));
  expect_rows(whole.with_rows({3, 3}, [](Index row) { return (row + 2) % 4; }),
              {6, 7, 8, 9, 10, 11, 0, 1, 2});
  expect_rows(whole.row_range(1, 2).with_columns([](Index col) { return (col + 1) % 3; }),
              {4, 5, 3, 7, 8, 6});
}

}  // namespace
}  // namespace graft
