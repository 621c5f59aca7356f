#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>

#include "graft/error.h"
#include "graft/parallel.h"

namespace graft {
namespace {

TEST(Combine, SumsOutputsWeightsLossesAndJoinsNorms) {
  const std::vector<ShardStepResult> shards = {{{1, 2}, 2, 3, 1}, {{10, -20}, 6, 4, 3}};
  const ShardStepResult whole = combine(shards);
  EXPECT_THAT(whole.partial_output, ::testing::ElementsAre(11, -18));
  EXPECT_EQ(whole.loss, 5);
  EXPECT_EQ(whole.grad_norm, 5);
  EXPECT_EQ(whole.samples, 4);
}

TEST(Combine, PassesOverTheLossOfAShardWithoutSamples) {
  const ShardStepResult none{{}, std::numeric_limits<float>::quiet_NaN(), 12, 0};
  EXPECT_EQ(combine(std::vector{none, {{}, 1.5, 5, 7}}).loss, 1.5);
  EXPECT_EQ(combine(std::vector{none, {{}, 1.5, 5, 7}}).grad_norm, 13);
  EXPECT_EQ(combine(std::vector{none}).loss, 0);
}

TEST(Combine, RefusesUnequalOutputsAndNone) {
  EXPECT_THROW(combine({}), InputError);
  EXPECT_THROW(combine(std::vector<ShardStepResult>{{{1, 2}}, {{1}}}), InputError);
  EXPECT_THROW(combine(std::vector<ShardStepResult>{{}, {{1}}}), InputError);
}

}  // namespace
}  // namespace graft
