#include "generate/generator.h"

#include <algorithm>
#include <bit>

#include "base/units.h"

namespace graft {
namespace {

constexpr Index kMaxSequences = 96;
// Enough for a chat to keep the state before its last answer while it makes the next.
constexpr Index kSpareStates = 2;

class Answer final : public SequenceOwner {
 public:
  Answer(const SamplingOptions& sampling, std::size_t prompt, Index length,
         Generator::OnToken on_token)
      : sampling_(sampling),
        key_(derive_key(sampling.seed, prompt)),
        prompt_(prompt),
        length_(length),
        on_token_(on_token) {}

  std::optional<Draw> draw() const override {
    return Draw{{sampling_.temperature, sampling_.top_p, sampling_.top_k, sampling_.min_p},
                Random(derive_key(key_, length_)).uniform()};
  }

  std::optional<TokenId> next(const Prediction& prediction, bool last) override {
    const TokenId token = prediction.token();
    ++length_;
    return on_token_(prompt_, token, last) ? std::optional(token) : std::nullopt;
  }

 private:
  SamplingOptions sampling_;
  std::uint64_t key_;
  std::size_t prompt_;
  Index length_;
  Generator::OnToken on_token_;
};

}  // namespace

Generator::Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend, Index cache_bytes)
    : spec_(spec),
      decoder_(decoder),
      backend_(backend),
      cache_bytes_(cache_bytes),
      costs_(KvCache::costs(spec, backend)) {}

Index Generator::max_length(PromptTokens prompt, const SamplingOptions& sampling) const {
  // The last token is only predicted, and so needs no position.
  return std::ssize(prompt) +
         std::min(sampling.max_tokens, spec_.max_positions + 1 - std::ssize(prompt));
}

void Generator::check(PromptTokens prompt, std::size_t index) const {
  if (prompt.empty()) fail_input("prompt {} has no tokens to continue", index + 1);
  if (std::ssize(prompt) > spec_.max_positions) {
    fail_input("prompt {} has {} tokens, but the model has only {} positions; shorten it",
               index + 1, prompt.size(), spec_.max_positions);
  }
  for (const TokenId id : prompt) {
    if (id < 0 || id >= spec_.vocabulary) {
      fail_input("prompt {} has the token id {}, which is beyond the model's vocabulary of {}",
                 index + 1, id, spec_.vocabulary);
    }
  }
}

SchedulerLimits Generator::limits_for(std::span<const PromptTokens> prompts,
                                      const SamplingOptions& sampling) const {
  const auto pages_beside = [&](Index states) { return costs_.pages_within(cache_bytes_, states); };
  Index most = 0;
  Index total = 0;
  for (const PromptTokens prompt : prompts) {
    const Index pages = pages_for(max_length(prompt, sampling));
    most = std::max(most, pages);
    total += pages;
  }
  if (costs_.state > cache_bytes_) {
    fail_input(
        "a sequence's recurrent state needs {}, but only {} of memory is free for it; close other "
        "programs or use a smaller model",
        format_bytes(costs_.state), format_bytes(cache_bytes_));
  }
  if (most > pages_beside(1)) {
    fail_input(
        "{} tokens need a cache of {}, and memory is free for {} tokens; shorten the prompt "
        "or lower --max-tokens",
        most * kPageTokens, format_bytes(most * costs_.page + costs_.state),
        pages_beside(1) * kPageTokens);
  }
  // States must leave pages for the longest sequence, and for as many of the mean length.
  const Index mean = total / std::ssize(prompts);
  Index sequences = std::min(kMaxSequences, std::ssize(prompts));
  while (costs_.state > 0 && pages_beside(sequences) < std::max(most, sequences * mean)) {
    --sequences;
  }
  // A power of two, so that a growing chat seldom loses its cache.
  const std::uint64_t wanted = most * sequences;
  const Index pages = std::min(static_cast<Index>(std::bit_ceil(wanted)), pages_beside(sequences));
  return {pages, sequences, pages_beside(sequences + kSpareStates) >= pages ? kSpareStates : 0};
}

Scheduler& Generator::scheduler_for(const SchedulerLimits& limits) {
  if (scheduler_ && scheduler_->limits().pages >= limits.pages &&
      scheduler_->limits().sequences >= limits.sequences) {
    return *scheduler_;
  }
  return scheduler_.emplace(spec_, decoder_, backend_, limits);
}

void Generator::generate(std::span<const PromptTokens> prompts, const SamplingOptions& sampling,
                         OnToken on_token, FunctionRef<void()> before_pass) try {
  check_ranges(sampling);
  for (std::size_t index = 0; index < prompts.size(); ++index) check(prompts[index], index);
  if (prompts.empty()) return;
  Scheduler& scheduler = scheduler_for(limits_for(prompts, sampling));
  const auto check_weights = [this] { decoder_.check_weights(); };
  for (std::size_t next = 0; next < prompts.size() || scheduler.running() + scheduler.waiting() > 0;
       scheduler.step(check_weights)) {
    before_pass();
    // Before a pass too, since reading a file that was cut short ends the process.
    check_weights();
    for (; next < prompts.size() && scheduler.waiting() < kMaxSequences; ++next) {
      const PromptTokens prompt = prompts[next];
      scheduler.add({std::make_shared<Answer>(sampling, next, std::ssize(prompt), on_token),
                     {prompt.begin(), prompt.end()},
                     max_length(prompt, sampling)});
    }
  }
} catch (...) {
  scheduler_.reset();
  throw;
}

}  // namespace graft
