// The choice of keys for sparse attention.

#include "backend/selection.h"

#include <cmath>
#include <cstring>

#include "backend/contenders.h"
#include "backend/trial.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;
constexpr Storage kDense{.gap = 0};

const std::vector<std::int32_t> kFirstPages{4, 1, 3};
const std::vector<std::int32_t> kSecondPages{0, 2};
const std::vector<Span> kPlainSpans{{0, 2}, {2, 140}, {142, 0}, {142, 1}, {143, 31}};
// They begin inside a group, and the first crosses a page.
const std::vector<Span> kCachedSpans{{0, 60, 101, kFirstPages}, {60, 1, 89, kSecondPages}};
constexpr Index kKeyRows = 5 * kPageTokens;

TEST_P(BackendTest, PoolsKeys) {
  const std::vector<float> frequencies{1, 0.3F, 0.01F};
  for (const auto* spans : {&kPlainSpans, &kCachedSpans}) {
    for (const auto& [group, size] : {std::pair{1, 6}, {3, 19}, {5, 70}}) {
      Trial trial(compute());
      const Matrix keys = trial.random(compute(), kKeyRows, size);
      trial.compare(
          PoolKeys{{keys, *spans, group}, trial.random_vector(size), 0.01F, 1, frequencies, 1.2F},
          {{"keys", keys, {.absolute = 64 * kRoundF32}}});
    }
  }
}

// Small whole numbers make every score exact, and many of them equal.
Matrix whole_numbers(Trial& trial, DType type, Index rows, Index cols) {
  const Matrix m = trial.random(type, rows, cols);
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < cols; ++col) set(m, row, col, std::round(2 * get(m, row, col)));
  }
  return m;
}

TEST_P(BackendTest, SelectsGroups) {
  for (const auto* spans : {&kPlainSpans, &kCachedSpans}) {
    for (const auto& [group, size] : {std::pair{1, 3}, {3, 19}, {4, 70}}) {
      Trial trial(compute());
      const GroupedKeys grouped{whole_numbers(trial, compute(), kKeyRows, size), *spans, group};
      const Index tokens = grouped.tokens();
      const SelectGroups op{
          grouped, whole_numbers(trial, compute(), tokens, 2 * size), 7,
          trial.blank(kF32, tokens, ceil_div(Index{161}, 32 * Index{group}), kDense)};
      // Words may look like NaN, so they are compared as bits.
      const Matrix bits = trial.blank(kF32, tokens, 32 * op.words.cols);
      check(op, compute());
      trial.compare_runs(
          [&](Backend& backend) {
            backend.run(op);
            finish(backend);
            for (Index row = 0; row < tokens; ++row) {
              for (Index i = 0; i < bits.cols; ++i) {
                set(bits, row, i, static_cast<float>(op.words_of(row)[i / 32] >> i % 32 & 1));
              }
            }
            std::memset(op.words.data, 0, op.words.size() * 4);
          },
          {{"bits", bits}, {"words", op.words}});
    }
  }
}

TEST(Selection, TakesTheBestGroupsAndTheTailAndGivesTiesToTheEarlier) {
  Trial trial(kF32);
  const std::vector<Span> spans{{0, 11}};
  const SelectGroups op{{trial.blank(kF32, 11, 1), spans, 2},
                        trial.blank(kF32, 11, 2),
                        2,
                        trial.blank(kF32, 11, 1, kDense)};
  // With heads of 1 and -2, the groups score 1, 2, 2, 4 and 0.5.
  const float keys[] = {1, 2, -1, -2, 0.5F};
  for (Index row = 0; row < 11; ++row) {
    if (row % 2 == 1) set(op.grouped.keys, row, 0, keys[row / 2]);
    set(op.queries, row, 0, 1);
    set(op.queries, row, 1, -2);
  }
  trial.run(op);
  const std::uint32_t expected[] = {0b1,    0b1,    0b11,    0b11,   0b111,   0b110,
                                    0b1110, 0b1010, 0b11010, 0b1010, 0b101010};
  for (Index row = 0; row < 11; ++row) EXPECT_EQ(*op.words_of(row), expected[row]) << row;
}

TEST(Selection, RefusesTooFewWordsAndPagesOutsideTheCache) {
  Trial trial(kF32);
  const Matrix keys = trial.random(kF32, kKeyRows, 4);
  SelectGroups op{
      {keys, kCachedSpans, 5}, trial.random(kF32, 61, 8), 1, trial.blank(kF32, 61, 1, kDense)};
  EXPECT_THROW(check(op, kF32), Error);
  op.grouped.group = 6;
  check(op, kF32);
  op.grouped.keys = keys.row_range(0, kKeyRows - 1);
  EXPECT_THROW(check(op, kF32), Error);
}

}  // namespace
}  // namespace graft::testing
