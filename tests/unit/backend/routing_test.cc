#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/expert_cases.h"
#include "backend/finite_differences.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;
using enum RoutingRule::Scores;
using enum RoutingRule::GroupScore;
using enum MoeCombineGradientStrategy;
using ::testing::ElementsAre;

constexpr RoutingRule kRules[] = {
    {1, 1, Sigmoid},
    {5, 2, Softmax},
    {5, 5, Softmax, 1, 1, Maximum, true},
    {7, 3, Softmax, 1, 1, Maximum, true, 1.5F},
    {6, 2, Sigmoid, 1, 1, Maximum, false, 2.5F},
    {12, 3, Softmax, 4, 2, Maximum, false, 2},
    {12, 4, Sigmoid, 3, 2, TopTwoSum, true, 2.5F},
    {12, 4, Sigmoid, 3, 1, Maximum, true},
    {64, 8, Sigmoid, 8, 4, TopTwoSum, true},
};

Route with_extras(Trial& trial, Route op) {
  op.selection_bias = trial.random_vector(op.rule.experts);
  op.expert_scales = trial.random_vector(op.rule.experts);
  return op;
}

TEST_P(BackendTest, Routing) {
  for (const RoutingRule& rule : kRules) {
    for (const bool extras : {false, true}) {
      SCOPED_TRACE(fmt::format("rule {}, extras {}", &rule - kRules, extras));
      Trial trial(compute());
      Route op = make_route(trial, rule, 70);
      if (extras) op = with_extras(trial, op);
      trial.compare(op, {{"choices", memory_of(op.choices)}, {"weights", op.weights, {0, 1e-6}}});

      const RouteBackward back{op, trial.random(kF32, 70, rule.chosen),
                               trial.blank(kF32, 70, rule.experts),
                               extras ? trial.random_vector(rule.experts) : Matrix{}};
      trial.compare(
          back, {{"dlogits", back.dlogits, {1e-6}}, {"dscales", back.dexpert_scales, sum_of(70)}});

      const Dispatch sort = make_dispatch(trial, op);
      trial.compare(sort, {{"starts", memory_of(sort.rows.starts)},
                           {"tokens", memory_of(sort.rows.tokens)},
                           {"weights", sort.rows.weights},
                           {"places", memory_of(sort.rows.places)}});
    }
  }
}

std::vector<std::int32_t> choices_for(const RoutingRule& rule, const std::vector<float>& logits,
                                      const std::vector<float>& bias = {}) {
  Trial trial(kF32);
  Route op = make_route(trial, rule, 1);
  if (!bias.empty()) op.selection_bias = trial.random_vector(rule.experts);
  std::ranges::copy(logits, op.logits.floats());
  if (!bias.empty()) std::ranges::copy(bias, op.selection_bias.floats());
  trial.compare(op, {{"choices", memory_of(op.choices)}, {"weights", op.weights, {0, 1e-6}}});
  return {op.choices.begin(), op.choices.end()};
}

TEST(Routing, TiesGoToTheLowerIndex) {
  EXPECT_THAT(choices_for({5, 2}, {1, 1, 1, 1, 1}), ElementsAre(0, 1));
  EXPECT_THAT(choices_for({5, 2}, {0, 1, 0, 2, 1}), ElementsAre(1, 3));
  EXPECT_THAT(choices_for({6, 2, Sigmoid, 3, 1, TopTwoSum}, {0, 0, 1, 2, 2, 1}), ElementsAre(2, 3));
  EXPECT_THAT(choices_for({6, 1, Softmax, 3, 2}, {0, 0, 1, 2, 2, 1}), ElementsAre(3));
}

TEST(Routing, ScoresThatRoundAlikeAreNoTie) {
  EXPECT_THAT(choices_for({3, 1, Sigmoid}, {50, 60, 55}), ElementsAre(1));
  EXPECT_THAT(choices_for({3, 2, Softmax}, {-900, 0, -800}), ElementsAre(1, 2));
}

TEST(Routing, GroupsAreScoredAsTheRuleSays) {
  const std::vector<float> logits = {3, -3, 1, 1};
  EXPECT_THAT(choices_for({4, 1, Sigmoid, 2, 1, Maximum}, logits), ElementsAre(0));
  EXPECT_THAT(choices_for({4, 1, Sigmoid, 2, 1, TopTwoSum}, logits), ElementsAre(2));
  // A closed group loses even to scores that the bias has made negative.
  EXPECT_THAT(choices_for({4, 2, Sigmoid, 2, 1}, logits, {0, -5, 0, 0}), ElementsAre(0, 1));
}

TEST(Routing, LogitsThatAreNoNumbersGiveValidChoicesAndNoWeights) {
  Trial trial(kF32);
  const Route op = with_extras(trial, make_route(trial, kRules[6], 1));
  std::fill_n(op.logits.floats(), op.rule.experts, kNan);
  make_cpu_backend(kF32, Isa::Portable, 1)->run(op);
  EXPECT_THAT(op.choices, ElementsAre(0, 1, 2, 3));
  EXPECT_TRUE(std::isnan(get(op.weights, 0, 0)));
}

TEST(Routing, AnImpossibleRuleIsRefused) {
  for (const RoutingRule& rule :
       {RoutingRule{4, 5}, RoutingRule{6, 2, Softmax, 4, 2}, RoutingRule{6, 3, Softmax, 3, 1},
        RoutingRule{4, 1, Sigmoid, 4, 2, TopTwoSum}}) {
    Trial trial(kF32);
    EXPECT_THROW(check(make_route(trial, rule, 2), kF32), Error);
  }
}

TEST(Routing, HasTheGradientOfFiniteDifferences) {
  for (const RoutingRule& rule : std::span(kRules).first(8)) {
    Trial trial(kF32);
    const Route op = with_extras(trial, make_route(trial, rule, 4));
    const RouteBackward back{op, trial.random(kF32, 4, rule.chosen),
                             trial.blank(kF32, 4, rule.experts), trial.random_vector(rule.experts)};
    trial.run(Fill{back.dexpert_scales});
    trial.run(op);
    trial.run(back);
    const auto forward = [&] { trial.run(op); };
    expect_gradient(forward, op.weights, back.dweights, op.logits, back.dlogits);
    expect_gradient(forward, op.weights, back.dweights, op.expert_scales, back.dexpert_scales);
  }
}

constexpr Span kSpans[] = {{0, 1}, {1, 40}, {41, 9}};

TEST_P(BackendTest, BalancingLoss) {
  Trial trial(compute());
  const TallyBalance op{trial.random(kF32, 50, 7), 3, kSpans, trial.blank(kF32, 3, 7),
                        trial.random(kF32, 3, 7)};
  trial.run(Fill{op.counts, 2});
  trial.compare(op, {{"counts", op.counts}, {"probabilities", op.probabilities, sum_of(40)}});
  const BalanceGradient back{op.logits, kSpans, op.counts, 0.3F, trial.random(kF32, 50, 7)};
  trial.compare(back, {{"dlogits", back.dlogits, {1e-6}}});
}

TEST(BalancingLoss, HasTheGradientOfFiniteDifferences) {
  Trial trial(kF32);
  const std::array spans = {Span{0, 2}, Span{2, 2}};
  const TallyBalance op{trial.random(kF32, 4, 3), 1, spans, trial.random(kF32, 2, 3),
                        trial.random(kF32, 2, 3)};
  const BalanceGradient back{op.logits, spans, trial.random(kF32, 2, 3), 2,
                             trial.random(kF32, 4, 3)};
  trial.run(Fill{back.dlogits});
  trial.run(back);
  const auto forward = [&] {
    trial.run(Fill{op.probabilities});
    trial.run(op);
  };
  expect_gradient(forward, op.probabilities, back.counts, op.logits, back.dlogits);
}

TEST_P(BackendTest, Combine) {
  for (const Index width : {1, 33, 600}) {
    for (const bool plain : {false, true}) {
      Trial trial(compute());
      const Integers places = integers_of(trial, trial.distinct(27, 27));
      const Combine op{trial.random(compute(), 27, width), plain ? Integers{} : places,
                       plain ? Matrix{} : trial.random(kF32, 9, 3),
                       trial.random(plain ? compute() : kF32, 9, width), !plain};
      trial.compare(op, {{"out", op.out, sum_of(4)}});
    }
  }
}

TEST_P(BackendTest, CombineSumsInTheOrderOfTheSlots) {
  Trial trial(compute());
  const Integers places = integers_of(trial, {2, 0, 1});
  const Combine op{trial.blank(compute(), 3, 1), places, {}, trial.blank(kF32, 1, 1)};
  // Only in this order does the 1 survive.
  set(op.rows, 2, 0, 0x1p30F);
  set(op.rows, 0, 0, -0x1p30F);
  set(op.rows, 1, 0, 1);
  trial.compare(op, {{"out", op.out}});
  EXPECT_EQ(get(op.out, 0, 0), 1);
}

float serial_dot(const Matrix& left, const Matrix& right) {
  float sum = 0;
  for (Index col = 0; col < left.cols; ++col)
    sum = std::fma(get(left, 0, col), get(right, 0, col), sum);
  return sum;
}

// As a warp runs it: every lane adds the one whose index differs in one bit, the highest first.
float plane_dot(const Matrix& left, const Matrix& right) {
  std::array<float, 32> lanes{};
  for (Index lane = 0; lane < 32; ++lane) {
    for (Index col = lane; col < left.cols; col += 32) {
      lanes[lane] = std::fma(get(left, 0, col), get(right, 0, col), lanes[lane]);
    }
  }
  for (const int bit : {16, 8, 4, 2, 1}) {
    const std::array<float, 32> before = lanes;
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = before[lane] + before[lane ^ bit];
  }
  return lanes[0];
}

TEST_P(BackendTest, CombineGradientKeepsItsOrderToTheBit) {
  constexpr Index kTokens = 3;
  Index differences = 0;
  for (const Index width : {1, 31, 32, 77, 512, 1100}) {
    for (const Index chosen : {1, 8, 11}) {
      Trial trial(compute());
      const Integers places =
          integers_of(trial, trial.distinct(kTokens * chosen, kTokens * chosen));
      const CombineGradient serial{Serial,
                                   trial.random(chosen == 8 ? compute() : kF32, kTokens, width),
                                   trial.random(compute(), kTokens * chosen, width), places,
                                   trial.blank(kF32, kTokens, chosen)};
      const CombineGradient plane{Plane, serial.dy, serial.rows, places,
                                  trial.blank(kF32, kTokens, chosen)};
      // With no tolerance, each instruction set has the bits that are left for the checks below.
      trial.compare(serial, {{"serial", serial.dweights}});
      trial.compare(plane, {{"plane", plane.dweights}});
      for (Index slot = 0; slot < kTokens * chosen; ++slot) {
        const Matrix dy = serial.dy.row_range(slot / chosen, 1);
        const Matrix row = serial.rows.row_range(places[slot], 1);
        const float by_chain = get(serial.dweights, slot / chosen, slot % chosen);
        const float by_lanes = get(plane.dweights, slot / chosen, slot % chosen);
        ASSERT_EQ(std::bit_cast<int>(by_chain), std::bit_cast<int>(serial_dot(dy, row)));
        ASSERT_EQ(std::bit_cast<int>(by_lanes), std::bit_cast<int>(plane_dot(dy, row)));
        double magnitudes = 0;
        for (Index col = 0; col < width; ++col)
          magnitudes += std::abs(get(dy, 0, col) * get(row, 0, col));
        ASSERT_NEAR(by_chain, by_lanes, 1e-6 * magnitudes);
        differences += by_chain != by_lanes ? 1 : 0;
      }
    }
  }
  EXPECT_GT(differences, 50);
}

TEST_P(BackendTest, CombineGradientsDifferWhereAChainLosesSmallTerms) {
  Trial trial(compute());
  CombineGradient op{
      Serial, trial.blank(kF32, 1, 33), trial.blank(compute(), 1, 33), {}, trial.blank(kF32, 1, 1)};
  trial.run(Fill{op.dy, 1});
  trial.run(Copy{op.dy, op.rows});
  set(op.dy, 0, 0, 0x1p25F);
  set(op.dy, 0, 32, -0x1p25F);
  trial.compare(op, {{"serial", op.dweights}});
  EXPECT_EQ(get(op.dweights, 0, 0), 0);
  op.strategy = Plane;
  trial.compare(op, {{"plane", op.dweights}});
  EXPECT_EQ(get(op.dweights, 0, 0), 31);
}

}  // namespace
}  // namespace graft::testing
