// Shared prefixes, preemption and scoring, against passes that have no cache.

#include "generate/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "base/random.h"
#include "model/tiny_model.h"

namespace graft::testing {
namespace {

using Tokens = std::vector<TokenId>;

// Follows a given text, and notes how likely the model finds it.
class Reader final : public SequenceOwner {
 public:
  Reader(Tokens whole, Index prompt) : text(std::move(whole)), done(prompt) {}

  // Every other token is scored from its fetched logits.
  std::optional<Draw> draw() const override {
    if (done % 2 == 0) return std::nullopt;
    return Draw{.best_count = done % 3, .given = text.at(done)};
  }
  std::optional<TokenId> next(const Prediction& prediction, bool /*last*/) override {
    if (draw()) {
      score(prediction);
    } else {
      logprobs.push_back(score_token(prediction.fetch_logits(), text.at(done), 0).chosen.logprob);
    }
    return text[done++];
  }
  void score(const Prediction& prediction) override {
    logprobs.push_back(prediction.scores().chosen.logprob);
  }
  void started(Index count) override { cached = count; }
  bool abandoned() const override { return done >= leaves_at; }

  Tokens text;
  Index done;
  Index cached = -1;
  Index leaves_at = 1 << 30;
  std::vector<float> logprobs;
};

class SchedulerTest : public ::testing::TestWithParam<Kind> {
 protected:
  Scheduler make(const SchedulerLimits& limits) {
    return {model_.spec(), decoder_, *backend_, limits};
  }

  Tokens random_text(Index length, Tokens start = {}) {
    while (std::ssize(start) < length) {
      start.push_back(static_cast<TokenId>(random.below(model_.spec().vocabulary)));
    }
    start.resize(length);
    return start;
  }

  std::shared_ptr<Reader> add(Scheduler& scheduler, const Tokens& text, Index prompt,
                              bool scores = false, std::uint8_t digest = 0) {
    auto reader = readers_.emplace_back(std::make_shared<Reader>(text, prompt));
    scheduler.add({reader,
                   {text.begin(), text.begin() + prompt},
                   std::ssize(text),
                   {.digest = {digest}},
                   scores ? std::optional<Index>(1) : std::nullopt});
    return reader;
  }

  void finish(Scheduler& scheduler) {
    while (scheduler.running() + scheduler.waiting() > 0) scheduler.step();
    EXPECT_EQ(scheduler.held_pages(), 0);
    for (const auto& reader : std::exchange(readers_, {})) {
      const Index end = std::min(std::ssize(reader->text), reader->leaves_at);
      ASSERT_EQ(reader->done, end);
      const Tokens read(reader->text.begin(), reader->text.begin() + end);
      const Row row{read, read};
      const auto expected =
          decoder_.score(model_.batch_of({&row, 1})).last(reader->logprobs.size());
      for (std::size_t i = 0; i < expected.size(); ++i) {
        ASSERT_NEAR(reader->logprobs[i], expected[i], 1e-4) << i;
      }
    }
  }

  Random random{5};

 private:
  TinyModel model_{tiny_spec(GetParam()), [](const Tensor&) { return false; }};
  std::unique_ptr<Backend> backend_ = make_cpu_backend(DType::F32, supported_isas().back(), 1);
  Decoder decoder_{model_.spec(), model_.weights(), *backend_};
  std::vector<std::shared_ptr<Reader>> readers_;
};

INSTANTIATE_TEST_SUITE_P(, SchedulerTest,
                         ::testing::Values(Kind::Modern, Kind::Hybrid, Kind::Streams));

TEST_P(SchedulerTest, ALaterPromptReusesWholePagesOfTheSameAdapter) {
  Scheduler scheduler = make({.pages = 16, .sequences = 2, .spare_states = 4});
  const Tokens first = random_text(150);
  const auto cached_of = [&](const Tokens& text, std::uint8_t digest = 0) {
    const auto reader = add(scheduler, text, std::ssize(text) - 3, false, digest);
    finish(scheduler);
    return reader->cached;
  };
  EXPECT_EQ(cached_of(first), 0);
  EXPECT_EQ(cached_of(random_text(200, first)), 128);
  EXPECT_EQ(cached_of(first, 1), 0);
  // A recurrent state is kept once a prompt has parted from the others there.
  EXPECT_EQ(cached_of(random_text(140, random_text(70, first))),
            GetParam() == Kind::Modern ? 64 : 0);
  EXPECT_EQ(cached_of(random_text(140, random_text(70, first))), 64);
}

TEST_P(SchedulerTest, TwinsThatArriveTogetherReadTheirPromptOnce) {
  Scheduler scheduler = make({.pages = 16, .sequences = 3, .spare_states = 1});
  const Tokens prompt = random_text(135);
  for (int i = 0; i < 3; ++i) add(scheduler, random_text(140, prompt), 135);
  finish(scheduler);
  EXPECT_EQ(scheduler.totals().cached_prompt_tokens, 2 * 128);
}

TEST_P(SchedulerTest, AnyMixInACacheThatIsTooSmall) {
  Scheduler scheduler =
      make({.pages = 5, .sequences = 4, .spare_states = 1, .prefill_tokens_beside_decode = 37});
  const Tokens common = random_text(140);
  for (int i = 0; i < 14; ++i) {
    const Index prompt = 1 + static_cast<Index>(random.below(140));
    const Index answer = 1 + static_cast<Index>(random.below(90));
    const Tokens start = random_text(static_cast<Index>(random.below(140)), common);
    const auto reader = add(scheduler, random_text(prompt + answer, start), prompt, i % 3 == 0);
    if (i % 5 == 4) reader->leaves_at = prompt + 1 + answer / 2;
  }
  finish(scheduler);
  EXPECT_GT(scheduler.totals().preemptions, 0);
}

TEST(Likeliest, IsTheFirstOfTheLargest) {
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<float> logits(1 + random.below(70));
    for (float& logit : logits) logit = static_cast<float>(random.below(40));
    EXPECT_EQ(argmax(logits), std::ranges::max_element(logits) - logits.begin());
    logits[random.below(logits.size())] = NAN;
    EXPECT_THROW(argmax(logits), Error);
  }
}

}  // namespace
}  // namespace graft::testing
