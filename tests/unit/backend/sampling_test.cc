#include "backend/sampling.h"

#include <fmt/core.h>

#include <cmath>

#include "backend/contenders.h"
#include "backend/trial.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;

// An id that is wrong is wrong by 1 or more.
constexpr Tolerance kLogprob{.absolute = 256 * kRoundF32};

const std::vector<DrawOptions> kOptions{
    {.temperature = 0, .top_k = 3},
    {.temperature = 1},
    {.temperature = 1e-60},
    {.temperature = 0.6, .top_k = 1},
    {.temperature = 2, .top_k = 20},
    {.temperature = 0.7, .top_p = 0.83},
    {.temperature = 0.7, .min_p = 0.05},
    {.temperature = 1.5, .top_p = 0.61, .top_k = 290, .min_p = 0.4}};

void compare_draws(Trial& trial, const Matrix& logits, Index best_count) {
  Random random(logits.cols);
  std::vector<Draw> draws;
  for (const DrawOptions& options : kOptions) {
    const Index index = std::ssize(draws);
    draws.push_back({.options = options,
                     .uniform = random.uniform(),
                     .best_count = index % 3 == 0 ? best_count : index % 3 - 2,
                     .row = index % logits.rows});
  }
  draws.push_back({.options = kOptions[1], .best_count = 0, .given = 0});
  const Sample op{logits, draws, trial.random(kF32, std::ssize(draws), 2 * best_count + 2)};
  trial.compare(op, {{"results", op.results, kLogprob}});
}

TEST_P(BackendTest, Samples) {
  // The last has more chunks than a GPU's block has threads.
  for (const Index vocabulary : {1, 7, 256, 1301, 70001}) {
    SCOPED_TRACE(vocabulary);
    Trial trial(compute());
    const Matrix logits = trial.blank(kF32, 2, vocabulary);
    trial.randomize(logits, -6, 6);
    // Else rounding would decide between neighbours.
    if (vocabulary > 10000) trial.randomize(logits.col_range(300, vocabulary - 5000), -40, -30);
    compare_draws(trial, logits, std::min<Index>(vocabulary, 7));
  }
}

TEST_P(BackendTest, SamplesAmongTiesAndMaskedTokens) {
  Trial trial(compute());
  const Matrix logits = trial.random(kF32, 3, 600);
  for (Index id = 0; id < logits.cols; ++id) {
    set(logits, 0, id, id % 97 == 50 ? static_cast<float>(id % 2) : -kInfinity);
    set(logits, 1, id, std::round(2 * get(logits, 1, id)));
    set(logits, 2, id, id % 2 == 0 ? 0.0F : -0.0F);
  }
  for (Index row = 0; row < logits.rows; ++row) {
    SCOPED_TRACE(row);
    compare_draws(trial, logits.row_range(row, 1), 9);
  }
}

TEST_P(BackendTest, SamplingMarksRowsThatAreNotNumbers) {
  Trial trial(compute());
  const Matrix logits = trial.random(kF32, 4, 300);
  set(logits, 0, 299, kNan);
  set(logits, 1, 5, kInfinity);
  trial.run(Fill{logits.row_range(2, 1), -kInfinity});
  compare_draws(trial, logits, 1);
}

// Evenly spaced draws give each token its share, which is worked out by hand here.
TEST_P(BackendTest, SamplingHasTheExactDistribution) {
  static constexpr std::array kWeights{1.0F, 4.0F, 2.0F, 8.0F, 2.0F, 0.5F};
  struct Expected {
    DrawOptions options;
    std::array<int, kWeights.size()> counts;
  };
  for (const auto& [options, counts] :
       {Expected{{.temperature = 1}, {2, 8, 4, 16, 4, 1}},
        Expected{{.temperature = 0.5, .top_k = 2}, {0, 1, 0, 4, 0, 0}},
        Expected{{.temperature = 1, .top_k = 3}, {0, 2, 1, 4, 1, 0}},
        Expected{{.temperature = 1, .top_p = 0.75}, {0, 2, 1, 4, 0, 0}},
        Expected{{.temperature = 1, .top_p = 0.7, .top_k = 3}, {0, 1, 0, 2, 0, 0}},
        Expected{{.temperature = 1, .min_p = 0.1}, {1, 4, 2, 8, 2, 0}}}) {
    SCOPED_TRACE(fmt::format("top-k {} top-p {}", options.top_k, options.top_p));
    Trial trial(compute());
    const Matrix logits = trial.blank(kF32, 1, kWeights.size());
    int total = 0;
    for (Index id = 0; id < logits.cols; ++id) {
      set(logits, 0, id, std::log(kWeights[id]));
      total += counts[id];
    }
    std::vector<Draw> draws(total);
    for (int i = 0; i < total; ++i) draws[i] = {options, (i + 0.5) / total};
    const Sample op{logits, draws, trial.blank(kF32, total, 1)};
    trial.compare(op, {{"tokens", op.results}});
    std::array<int, kWeights.size()> drawn{};
    for (int i = 0; i < total; ++i) ++drawn.at(static_cast<std::size_t>(get(op.results, i, 0)));
    EXPECT_EQ(drawn, counts);
  }
}

TEST(Sampling, RefusesWhatLiesOutsideItsMatrices) {
  Trial trial(kF32);
  const auto check_one = [&](const Draw& draw) {
    check(Sample{trial.blank(kF32, 2, 5), {&draw, 1}, trial.blank(kF32, 1, 4)}, kF32);
  };
  check_one({.best_count = 1, .given = 4, .row = 1});
  for (const Draw& draw : {Draw{.row = 2}, Draw{.given = 5}, Draw{.best_count = 2},
                           Draw{.uniform = 1}, Draw{.options = {.top_p = 0}}}) {
    EXPECT_THROW(check_one(draw), Error);
  }
}

}  // namespace
}  // namespace graft::testing
