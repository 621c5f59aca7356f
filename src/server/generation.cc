#include "server/generation.h"

#include <algorithm>

#include "api/runtime.h"
#include "base/utf8.h"
#include "chat/stop_strings.h"
#include "generate/predictions.h"

namespace graft::server {
namespace {

constexpr std::chrono::milliseconds kPatience{50};

SamplingOptions with_some_tokens(SamplingOptions sampling) {
  sampling.max_tokens = std::max<Index>(sampling.max_tokens, 1);
  return sampling;
}

}  // namespace

struct Generation::Shared {
  explicit Shared(GenerationSettings chosen) : settings(std::move(chosen)) {
    check_ranges(with_some_tokens(settings.sampling));
  }

  void post(AnswerEvent event) {
    const std::scoped_lock lock(mutex);
    events.push_back(std::move(event));
    posted.notify_one();
  }

  const GenerationSettings settings;
  std::atomic<bool> abandoned = false;
  /// These two are the model's thread's.
  Sampler sampler;
  std::vector<float> changed_logits;

  std::mutex mutex;
  std::condition_variable posted;
  std::vector<AnswerEvent> events;
};

class Generation::Answer final : public SequenceOwner {
 public:
  Answer(std::shared_ptr<Shared> shared, Lease adapter, Index index, Index draw,
         std::span<const TokenId> prompt, const TokenIndex* tokens)
      : shared_(std::move(shared)),
        adapter_(std::move(adapter)),
        index_(index),
        key_(derive_key(settings_.sampling.seed, draw)),
        length_(std::ssize(prompt)),
        penalties_(settings_.rules, prompt) {
    if (const std::optional<ChatFormat>& chat = adapter_->chat) {
      text_.emplace(answer_stream(*chat, prompt, settings_.raw));
    }
    if (settings_.grammar) constraint_.emplace(*settings_.grammar, *tokens, settings_.end_tokens);
  }
  Answer(const Answer&) = delete;
  Answer& operator=(const Answer&) = delete;

  ~Answer() override {
    if (!ended_)
      fail_with(std::make_exception_ptr(Error("the model failed; see the server's log")));
  }

  bool abandoned() const override { return ended_ || shared_->abandoned; }
  void started(Index cached) override { next_.cached_tokens = cached; }

  void score(const Prediction& prediction) override {
    try {
      next_.prompt_scores.push_back(prediction.scores());
    } catch (const std::exception&) {
      fail_with(std::current_exception());
    }
  }

  std::optional<Draw> draw() const override {
    return changes_logits() ? std::nullopt : std::optional(next_draw());
  }

  std::optional<TokenId> next(const Prediction& prediction, bool last) override {
    if (ended_) return std::nullopt;
    try {
      AnswerEvent event = std::exchange(next_, {});
      event.answer = index_;
      if (settings_.sampling.max_tokens > 0) add_token(prediction, event);
      if (last && event.finish == Finish::None) event.finish = Finish::Length;
      ended_ = event.finish != Finish::None;
      if (ended_ && text_) end_text(*text_, event);
      const std::optional<TokenId> token = ended_ ? std::nullopt : event.token;
      shared_->post(std::move(event));
      return token;
    } catch (const std::exception&) {
      fail_with(std::current_exception());
      return std::nullopt;
    }
  }

 private:
  // The others in the batch go on.
  void fail_with(std::exception_ptr error) {
    ended_ = true;
    shared_->post({.answer = index_, .error = std::move(error)});
  }

  bool changes_logits() const { return constraint_ || settings_.rules.any(); }

  Draw next_draw() const {
    const SamplingOptions& o = settings_.sampling;
    return {{o.temperature, o.top_p, o.top_k, o.min_p},
            Random(derive_key(key_, length_)).uniform(),
            settings_.top_logprobs.value_or(Draw::kUnscored)};
  }

  TokenId choose(const Prediction& prediction, std::optional<TokenScores>& scores) {
    if (!changes_logits()) {
      if (settings_.top_logprobs) scores = prediction.scores();
      return prediction.token();
    }
    const std::span<const float> logits = prediction.fetch_logits();
    std::vector<float>& changed = shared_->changed_logits;
    changed.assign(logits.begin(), logits.end());
    penalties_.apply(changed);
    if (constraint_) constraint_->mask(changed);
    const TokenId token = shared_->sampler.choose(changed, next_draw());
    if (settings_.top_logprobs) scores = score_token(logits, token, *settings_.top_logprobs);
    return token;
  }

  void add_token(const Prediction& prediction, AnswerEvent& event) {
    const TokenId token = choose(prediction, event.scores);
    ++length_;
    event.token = token;
    event.offset = characters_;
    if (std::ranges::count(settings_.stop_tokens, token) > 0 ||
        (!settings_.ignores_end_tokens && std::ranges::count(settings_.end_tokens, token) > 0)) {
      event.finish = Finish::Stop;
      return;
    }
    penalties_.count(token);
    if (constraint_) constraint_->accept(token);
    if (!text_) return;
    const std::string piece = text_->push(token);
    characters_ += std::ranges::count_if(piece, std::not_fn(utf8::is_continuation));
    event.text = stops_.push(piece);
    if (stops_.stopped()) event.finish = Finish::Stop;
  }

  void end_text(AnswerStream& text, AnswerEvent& event) {
    event.text += stops_.push(text.finish());
    event.text += stops_.finish();
    if (stops_.stopped()) event.finish = Finish::Stop;
  }

  const std::shared_ptr<Shared> shared_;
  const GenerationSettings& settings_ = shared_->settings;
  const Lease adapter_;
  const Index index_;
  const std::uint64_t key_;
  Index length_;
  Index characters_ = 0;
  Penalties penalties_;
  std::optional<Constraint> constraint_;
  std::optional<AnswerStream> text_;
  StopStrings stops_{settings_.stop_strings};
  AnswerEvent next_;
  bool ended_ = false;
};

Generation::Generation(GenerationSettings settings)
    : shared_(std::make_shared<Shared>(std::move(settings))) {}

Generation::~Generation() { shared_->abandoned = true; }

SequenceRequest Generation::add_answer(const Lease& adapter, std::vector<TokenId> prompt,
                                       Index max_length, Index draw, const TokenIndex* tokens) {
  const GenerationSettings& settings = shared_->settings;
  const Index length = std::ssize(prompt);
  const Index most =
      std::max<Index>(std::min(settings.sampling.max_tokens, max_length - length), 1);
  auto answer = std::make_shared<Answer>(shared_, adapter, answers_++, draw, prompt, tokens);
  const auto best_count =
      settings.scores_prompt ? std::optional(settings.top_logprobs.value_or(0)) : std::nullopt;
  return {std::move(answer), std::move(prompt), length + most,
          adapter->active(), best_count,        settings.cache_scope};
}

std::vector<AnswerEvent> Generation::take_events() {
  std::unique_lock lock(shared_->mutex);
  shared_->posted.wait_for(lock, kPatience, [this] { return !shared_->events.empty(); });
  return std::exchange(shared_->events, {});
}

}  // namespace graft::server
