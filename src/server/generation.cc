#include "server/generation.h"

#include <algorithm>

#include "config/groups.h"
#include "generate/predictions.h"

namespace graft::server {

struct Generation::Shared {
  explicit Shared(GenerationSettings chosen) : settings(std::move(chosen)) {
    SamplingOptions sampling = settings.sampling;
    sampling.max_tokens = std::max<Index>(sampling.max_tokens, 1);
    config::check_sampling(sampling);
  }

  void post(AnswerEvent event) {
    const std::scoped_lock lock(mutex);
    events.push_back(std::move(event));
    posted.notify_one();
  }

  const GenerationSettings settings;
  std::atomic<bool> abandoned = false;
  std::mutex mutex;
  std::condition_variable posted;
  std::vector<AnswerEvent> events;
};

// An answer that fails says so in an event, and the others in the batch go on.
class Generation::PostedAnswer final : public Answer {
 public:
  PostedAnswer(std::shared_ptr<Shared> shared, Lease adapter, Index index, Index draw,
               std::span<const TokenId> prompt)
      : Answer(shared->settings, prompt, draw),
        shared_(std::move(shared)),
        adapter_(std::move(adapter)),
        index_(index) {}
  PostedAnswer(const PostedAnswer&) = delete;
  PostedAnswer& operator=(const PostedAnswer&) = delete;

  ~PostedAnswer() override {
    if (!ended_)
      fail_with(std::make_exception_ptr(Error("the model failed; see the server's log")));
  }

  bool abandoned() const override { return ended_ || shared_->abandoned; }

  void score(const Prediction& prediction) override try {
    Answer::score(prediction);
  } catch (const std::exception&) {
    fail_with(std::current_exception());
  }

  std::optional<TokenId> next(const Prediction& prediction, bool last) override try {
    return ended_ ? std::nullopt : Answer::next(prediction, last);
  } catch (const std::exception&) {
    fail_with(std::current_exception());
    return std::nullopt;
  }

 private:
  bool emit(AnswerEvent event) override {
    ended_ = event.finish != Finish::None || event.error;
    event.answer = index_;
    shared_->post(std::move(event));
    return true;
  }

  void fail_with(std::exception_ptr error) { emit({.error = std::move(error)}); }

  const std::shared_ptr<Shared> shared_;
  const Lease adapter_;
  const Index index_;
  bool ended_ = false;
};

Generation::Generation(GenerationSettings settings)
    : shared_(std::make_shared<Shared>(std::move(settings))) {}

Generation::~Generation() { shared_->abandoned = true; }

SequenceRequest Generation::add_answer(const Lease& adapter, std::vector<TokenId> prompt,
                                       Index max_length, Index draw) {
  const GenerationSettings& settings = shared_->settings;
  const Index length = std::ssize(prompt);
  const Index most =
      std::max<Index>(std::min(settings.sampling.max_tokens, max_length - length), 1);
  auto answer = std::make_shared<PostedAnswer>(shared_, adapter, answers_++, draw, prompt);
  const auto best_count =
      settings.scores_prompt ? std::optional(settings.top_logprobs.value_or(0)) : std::nullopt;
  return {std::move(answer), std::move(prompt), length + most,
          adapter->active(), best_count,        settings.cache_scope};
}

std::vector<AnswerEvent> Generation::take_events() {
  constexpr std::chrono::milliseconds kPatience{50};
  std::unique_lock lock(shared_->mutex);
  shared_->posted.wait_for(lock, kPatience, [this] { return !shared_->events.empty(); });
  return std::exchange(shared_->events, {});
}

}  // namespace graft::server
