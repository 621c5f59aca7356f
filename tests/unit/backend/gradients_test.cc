// The reference backend's backward operations, against finite differences of its forward ones.

#include <cmath>

#include "backend/finite_differences.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;

class Gradient : public ::testing::Test {
 protected:
  Matrix random(Index rows, Index cols) { return trial.random(kF32, rows, cols); }
  Matrix random_like(const Matrix& m) { return random(m.rows, m.cols); }

  Matrix zeros(Index rows, Index cols) {
    const Matrix m = trial.blank(kF32, rows, cols);
    trial.run(Fill{m});
    return m;
  }

  void multiply(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate = false) {
    Gemm gemm{.out = out, .accumulate = accumulate};
    trial.run(Matmul{{&gemm.add(a, b), 1}});
  }

  Trial trial{kF32};
};

TEST_F(Gradient, OfABiasIsTheColumnSums) {
  Gemm gemm{.out = random(4, 5), .bias = random(1, 5)};
  gemm.add(random(4, 3), random(3, 5));
  const ColumnSums back{random(4, 5), zeros(1, 5)};
  trial.run(back);
  expect_gradient(
      [&] {
        trial.run(Matmul{{&gemm, 1}});
      },
      gemm.out, back.from, gemm.bias, back.sums);
}

TEST_F(Gradient, OfALookUpIsAnAccumulatingCopy) {
  const std::vector<std::int32_t> ids{2, 0, 2, 2};
  const Copy op{random(3, 5), random(4, 5), ids};
  const Copy back{random(4, 5), zeros(3, 5), {}, ids, true};
  trial.run(back);
  expect_gradient([&] { trial.run(op); }, op.to, back.from, op.from, back.to);
}

TEST_F(Gradient, OfANorm) {
  for (const bool centered : {false, true}) {
    for (const Index group : {0, 7}) {
      const float offset = centered ? 0 : 1;
      const Index weights = group == 0 ? 7 : 14;
      const Norm op{random(3, 14), random(1, weights), random(1, weights), 0.05F,  centered,
                    random(3, 14), random(3, 14),      random(3, 2),       offset, false,
                    group};
      const NormBackward back{
          random(3, 14), op.normalized, op.inverse_deviation, op.weight,         centered,
          random(3, 14), false,         zeros(1, weights),    zeros(1, weights), offset,
          group};
      const auto forward = [&] { trial.run(op); };
      forward();
      trial.run(back);
      expect_gradient(forward, op.y, back.dy, op.x, back.dx);
      expect_gradient(forward, op.y, back.dy, op.weight, back.dweight);
      expect_gradient(forward, op.y, back.dy, op.bias, back.dbias);
    }
  }
}

TEST_F(Gradient, OfRopeIsItsInverse) {
  const Matrix table = random(3, 4);
  const Matrix x = random(3, 12);
  const Matrix y = random(3, 12);
  const Matrix dy = random(3, 12);
  const Matrix dx = random(3, 12);
  for (const bool interleaved : {false, true}) {
    const auto rotate = [&](const Matrix& from, const Matrix& to, bool inverse) {
      trial.run(Copy{from, to});
      trial.run(Rope{to, table, 6, inverse, interleaved, 1.2F, 1});
    };
    rotate(dy, dx, true);
    expect_gradient([&] { rotate(x, y, false); }, y, dy, x, dx);
  }
}

TEST_F(Gradient, OfAttention) {
  const std::vector<Span> spans{{0, 5}, {5, 1}, {6, 3}};
  for (const auto& [window, cap] : {std::pair{0, 0.0F}, {3, 0.0F}, {3, 0.9F}}) {
    const Attention op{random(9, 16), random(9, 8), random(9, 8),  spans,        4,
                       1.3F,          window,       random(9, 16), random(9, 4), cap};
    const AttentionBackward back{op, random_like(op.out), random_like(op.q), random_like(op.k),
                                 random_like(op.v)};
    const auto forward = [&] { trial.run(op); };
    forward();
    trial.run(back);
    expect_gradient(forward, op.out, back.dout, op.q, back.dq);
    expect_gradient(forward, op.out, back.dout, op.k, back.dk);
    expect_gradient(forward, op.out, back.dout, op.v, back.dv);
  }
}

TEST_F(Gradient, OfAttentionWithSinksChunksASelectionAndNarrowValues) {
  const std::vector<Span> spans{{0, 7}, {7, 2}};
  const std::vector<std::uint32_t> bits{1, 1, 2, 3, 7, 6, 12, 0, 1};
  Attention op{random(9, 16), random(9, 8), random(9, 6), spans, 4, 1.3F, 0,
               random(9, 12), random(9, 4)};
  op.chunk = 5;
  op.sinks = random(1, 4);
  op.selection = {bits.data(), 1, 2};
  const AttentionBackward back{
      op,         random_like(op.out), random_like(op.q), random_like(op.k), random_like(op.v),
      zeros(1, 4)};
  const auto forward = [&] { trial.run(op); };
  forward();
  trial.run(back);
  expect_gradient(forward, op.out, back.dout, op.q, back.dq);
  expect_gradient(forward, op.out, back.dout, op.k, back.dk);
  expect_gradient(forward, op.out, back.dout, op.v, back.dv);
  expect_gradient(forward, op.out, back.dout, op.sinks, back.dsinks);
}

TEST_F(Gradient, OfAnActivation) {
  for (const Nonlinearity function :
       {Nonlinearity::Silu, Nonlinearity::GeluTanh, Nonlinearity::Sigmoid}) {
    for (const bool gated : {false, true}) {
      const auto gate = [&] { return gated ? random(3, 9) : Matrix{}; };
      const Activation op{function, random(3, 9), gate(), random(3, 9)};
      trial.randomize(op.x, -4, 4);
      const ActivationBackward back{function, op.x, op.up, random(3, 9), random(3, 9), gate()};
      trial.run(back);
      const auto forward = [&] { trial.run(op); };
      expect_gradient(forward, op.y, back.dy, op.x, back.dx);
      if (gated) expect_gradient(forward, op.y, back.dy, op.up, back.dup);
    }
  }
}

TEST_F(Gradient, OfDropoutIsDropout) {
  const std::vector<std::uint64_t> keys{1, 2, 3};
  const Dropout op{random(3, 9), random(3, 9), keys, 4, 0.4F};
  const Dropout back{random(3, 9), random(3, 9), keys, 4, 0.4F};
  trial.run(back);
  expect_gradient([&] { trial.run(op); }, op.to, back.from, op.from, back.to);
}

/// The parameter is the logits' soft cap.
class LossGradient : public Gradient, public ::testing::WithParamInterface<float> {};

INSTANTIATE_TEST_SUITE_P(, LossGradient, ::testing::Values(0.0F, 0.9F));

TEST_P(LossGradient, AtTheHeadsInputAndAtItsLogits) {
  const float cap = GetParam();
  constexpr Index kTokens = 4;
  constexpr Index kHidden = 5;
  constexpr Index kSlice = 3;

  const std::vector<std::int32_t> labels{0, 8, 3, 5};
  const Matrix x = random(kTokens, kHidden);
  const Matrix head = random(9, kHidden);
  const Matrix uncapped = random(kTokens, head.rows);
  const Matrix logits = cap == 0 ? uncapped : random_like(uncapped);
  const Matrix weights = random(kTokens, kSlice);
  const std::vector<float> of_logprobs{-0.7F, 0.4F, 0, -0.2F};
  const FinishLogprobs finish{random(kTokens, SoftmaxState::kColumns),
                              random(kTokens, 1),
                              random_like(x),
                              random_like(x),
                              of_logprobs,
                              cap};
  const auto from_logits = [&] {
    if (cap != 0) trial.run(Activation{Nonlinearity::SoftCap, uncapped, {}, logits, cap});
    for (Index first = 0; first < head.rows; first += kSlice) {
      trial.run(FoldLogits{logits.col_range(first, kSlice), first, labels, finish.state, weights,
                           finish.mixture, cap});
      multiply(finish.mixture, weights, head.row_range(first, kSlice), true);
    }
    trial.run(finish);
  };
  const auto from_x = [&] {
    multiply(uncapped, x, head.transposed());
    from_logits();
  };
  trial.run(Copy{head, finish.label_rows, labels});
  from_x();
  for (Index token = 0; token < kTokens; ++token) {
    double total = 0;
    for (Index id = 0; id < head.rows; ++id) total += std::exp(double{get(logits, token, id)});
    EXPECT_NEAR(get(finish.logprobs, token, 0), get(logits, token, labels[token]) - std::log(total),
                8 * kRoundF32);
  }

  const Matrix dx = random_like(x);
  const Matrix dlogits = random_like(logits);
  const Matrix dlogprobs = random(kTokens, 1);
  trial.run(Copy{finish.mixture, dx});
  for (Index first = 0; first < head.rows; first += kSlice) {
    trial.run(LogitGradient{logits.col_range(first, kSlice), first, labels, finish.state,
                            of_logprobs, dlogits.col_range(first, kSlice), cap});
  }
  for (Index token = 0; token < kTokens; ++token)
    trial.run(Fill{dlogprobs.row_range(token, 1), of_logprobs[token]});
  expect_gradient(from_logits, finish.logprobs, dlogprobs, uncapped, dlogits);
  expect_gradient(from_x, finish.logprobs, dlogprobs, x, dx);
}

TEST(DropoutMask, KeepsItsFractionIndependentlyInEachRowAndModule) {
  constexpr Index kColumns = 20000;
  const std::vector<std::uint64_t> keys{0, 1};
  const Dropout op{.token_keys = keys, .module_key = 0, .rate = 0.25F};
  const Dropout other{.token_keys = keys, .module_key = 1, .rate = 0.25F};
  const auto kept_by_both = [&](std::uint64_t first, std::uint64_t second) {
    double kept = 0;
    for (Index col = 0; col < kColumns; ++col)
      kept += op.keeps(first, col) && op.keeps(second, col);
    return kept / kColumns;
  };
  const double five_deviations = 2.5 / std::sqrt(kColumns);
  EXPECT_NEAR(kept_by_both(op.row_key(0), op.row_key(0)), 0.75, five_deviations);
  EXPECT_NEAR(kept_by_both(op.row_key(0), op.row_key(1)), 0.75 * 0.75, five_deviations);
  EXPECT_NEAR(kept_by_both(op.row_key(0), other.row_key(0)), 0.75 * 0.75, five_deviations);
  EXPECT_NEAR(kept_by_both(op.row_key(1), other.row_key(0)), 0.75 * 0.75, five_deviations);
}

}  // namespace
}  // namespace graft::testing
