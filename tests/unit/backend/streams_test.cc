// The operations on several residual streams.

#include "backend/streams.h"

#include "backend/finite_differences.h"
#include "backend/trial.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;
constexpr Index kWidths[] = {1, 7, 16, 37, 130};
// Enough for several tasks at the larger widths.
constexpr Index kRows = 70;
constexpr Index kStreams = 3;

TEST_P(BackendTest, MixesStreams) {
  for (const Index width : kWidths) {
    Trial trial(compute());
    const auto all = [&] { return trial.blank(compute(), kRows, kStreams * width); };
    const MixStreams op{trial.random(compute(), kRows, kStreams * width), all(),
                        trial.blank(compute(), kRows, width)};
    trial.randomize(op.gates, -8, 8);
    set(op.gates, 0, 0, 1e30F);
    set(op.gates, 1, 0, -1e30F);
    trial.compare(op, {{"y", op.y, sum_of(kStreams)}});
    const MixStreamsBackward back{op.x, op.gates, trial.random(compute(), kRows, width), all(),
                                  all()};
    trial.compare(back, {{"dx", back.dx, sum_of(1)}, {"dgates", back.dgates, sum_of(1)}});
  }
}

TEST_P(BackendTest, WritesStreams) {
  for (const Index width : kWidths) {
    Trial trial(compute());
    const WriteStreams op{trial.random(kF32, kRows, width), trial.blank(compute(), kRows, kStreams),
                          trial.random(kF32, kRows, kStreams * width)};
    trial.randomize(op.logits, -20, 20);
    set(op.logits, 0, 0, -1e30F);
    trial.compare(op, {{"streams", op.streams, sum_of(3)}});
    const WriteStreamsBackward back{op.x, op.logits, trial.random(kF32, kRows, kStreams * width),
                                    trial.blank(kF32, kRows, width),
                                    trial.blank(compute(), kRows, kStreams)};
    trial.compare(
        back, {{"dx", back.dx, sum_of(2 * kStreams)}, {"dlogits", back.dlogits, sum_of(width)}});
  }
}

// The gate is steepest around a score of 0, so these keep clear of it, on both sides.
GateValues gated_values(Trial& trial, DType type, Index rows, Index width) {
  const auto all = [&] { return trial.blank(type, rows, kStreams * width); };
  const GateValues op{all(), all(), trial.random(type, rows, width), all()};
  trial.randomize(op.queries, 0.4, 1);
  trial.randomize(op.keys, 0.4, 1);
  trial.randomize(op.keys.col_range(width, width), -1, -0.4);
  return op;
}

GateValuesBackward backward_of(Trial& trial, const GateValues& op) {
  const auto like = [&](const Matrix& m) { return trial.blank(m.type, m.rows, m.cols); };
  const Matrix dy = trial.random(op.y.type, op.y.rows, op.y.cols);
  return {op.queries, op.keys, op.values, dy, like(op.y), like(op.y), like(op.values)};
}

TEST_P(BackendTest, GatesValues) {
  for (const Index width : kWidths) {
    Trial trial(compute());
    const GateValues op = gated_values(trial, compute(), kRows, width);
    // Scores of exactly 0, and below the smallest that counts.
    trial.randomize(op.queries.row_range(0, 1), 0, 0);
    trial.randomize(op.queries.row_range(1, 1), 1e-9, 2e-9);
    trial.compare(op, {{"y", op.y, sum_of(width)}});
    const GateValuesBackward back = backward_of(trial, op);
    trial.compare(back, {{"dqueries", back.dqueries, sum_of(width)},
                         {"dkeys", back.dkeys, sum_of(width)},
                         {"dvalues", back.dvalues, sum_of(width)}});
    EXPECT_EQ(get(op.y, 0, 0), get(op.values, 0, 0) / 2);
    EXPECT_EQ(get(back.dqueries, 0, 0), 0);
    EXPECT_EQ(get(back.dqueries, 1, 0), 0);
  }
}

class StreamsGradient : public ::testing::Test {
 protected:
  Matrix random(Index cols) { return trial.random(kF32, 3, cols); }

  Trial trial{kF32};
};

TEST_F(StreamsGradient, OfTheGatedMean) {
  const MixStreams op{random(15), random(15), random(5)};
  const MixStreamsBackward back{op.x, op.gates, random(5), random(15), random(15)};
  trial.run(back);
  const auto forward = [&] { trial.run(op); };
  expect_gradient(forward, op.y, back.dy, op.x, back.dx);
  expect_gradient(forward, op.y, back.dy, op.gates, back.dgates);
}

TEST_F(StreamsGradient, OfTheWeightedWrite) {
  const WriteStreams op{random(5), random(3), random(15)};
  trial.randomize(op.logits, -4, 4);
  const WriteStreamsBackward back{op.x, op.logits, random(15), random(5), random(3)};
  trial.run(back);
  const auto forward = [&] {
    trial.run(Fill{op.streams, 0});
    trial.run(op);
  };
  expect_gradient(forward, op.streams, back.dstreams, op.x, back.dx);
  expect_gradient(forward, op.streams, back.dstreams, op.logits, back.dlogits);
}

TEST_F(StreamsGradient, OfGatedValues) {
  const GateValues op = gated_values(trial, kF32, 3, 5);
  const GateValuesBackward back = backward_of(trial, op);
  trial.run(back);
  const auto forward = [&] { trial.run(op); };
  expect_gradient(forward, op.y, back.dy, op.queries, back.dqueries);
  expect_gradient(forward, op.y, back.dy, op.keys, back.dkeys);
  expect_gradient(forward, op.y, back.dy, op.values, back.dvalues);
}

TEST(StreamChecks, RefuseStreamsThatAreNotWhole) {
  Trial trial(kF32);
  const auto of = [&](Index cols) { return trial.random(kF32, 2, cols); };
  EXPECT_THROW(check(MixStreams{of(10), of(10), of(4)}, kF32), Error);
  EXPECT_THROW(check(WriteStreams{of(4), of(2), of(12)}, kF32), Error);
  EXPECT_THROW(check(GateValues{of(12), of(8), of(4), of(12)}, kF32), Error);
}

}  // namespace
}  // namespace graft::testing
