#include "generate/generator.h"

#include <algorithm>
#include <bit>

#include "base/units.h"

namespace graft {
namespace {

constexpr Index kMaxSequences = 96;
// Enough for a chat to keep the state before its last answer while it makes the next.
constexpr Index kSpareStates = 2;

class ListedAnswer final : public Answer {
 public:
  ListedAnswer(const GenerationRequest& request, Index index, Generator::OnEvent on_event)
      : Answer(*request.settings, request.prompt, index), index_(index), on_event_(on_event) {}

 private:
  bool emit(AnswerEvent event) override {
    event.answer = index_;
    return on_event_(event);
  }

  Index index_;
  Generator::OnEvent on_event_;
};

}  // namespace

Generator::Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend,
                     MemoryBudget& budget, std::function<void()> check_weights)
    : spec_(spec),
      decoder_(decoder),
      backend_(backend),
      budget_(budget),
      check_weights_(std::move(check_weights)),
      costs_(KvCache::costs(spec, backend)) {}

Index Generator::max_length(Index prompt_length, const SamplingOptions& sampling) const {
  // The last token is only predicted, and so needs no position.
  return prompt_length + std::min(sampling.max_tokens, spec_.max_positions + 1 - prompt_length);
}

std::string Generator::obstacle(Index length, const SamplingOptions& sampling) const {
  if (length > spec_.max_positions) {
    return fmt::format("the prompt has {} tokens, but the model has only {} positions; shorten it",
                       length, spec_.max_positions);
  }
  const Index needed = max_length(length, sampling);
  const Index pages = costs_.pages_within(cache_bytes(), 1);
  if (pages_for(needed) <= pages || pages_for(needed - length + 1) > pages) return {};
  return format_message(
      "the prompt and its answer need {} tokens of KV cache, and memory is free for {}; shorten it "
      "or lower @max-tokens",
      needed, pages * kPageTokens);
}

void Generator::check(const GenerationRequest& request, std::size_t index, Index vocabulary) const {
  const std::span<const TokenId> prompt = request.prompt;

  if (prompt.empty()) fail_input("prompt {} has no tokens to continue", index + 1);
  if (std::ssize(prompt) > spec_.max_positions) {
    fail_input("prompt {} has {} tokens, but the model has only {} positions; shorten it",
               index + 1, prompt.size(), spec_.max_positions);
  }
  for (const TokenId id : prompt) {
    if (id < 0 || id >= vocabulary) {
      fail_input("prompt {} has the token id {}, which is beyond the model's vocabulary of {}",
                 index + 1, id, vocabulary);
    }
  }
}

SchedulerLimits Generator::limits_for(std::span<const GenerationRequest> requests) const {
  const auto pages_beside = [&](Index states) {
    return costs_.pages_within(cache_bytes(), states);
  };
  Index longest = 0;
  Index total = 0;
  for (const auto& [prompt, settings] : requests) {
    const Index pages = pages_for(max_length(std::ssize(prompt), settings->sampling));
    longest = std::max(longest, pages);
    total += pages;
  }
  if (costs_.state > cache_bytes()) {
    fail_input(
        "a sequence's recurrent state needs {}, but only {} of memory is free for it; close other "
        "programs or use a smaller model",
        format_bytes(costs_.state), format_bytes(cache_bytes()));
  }
  if (longest > pages_beside(1)) {
    fail_input(
        "{} tokens need a KV cache of {}, and memory is free for {} tokens; shorten the prompt "
        "or lower @max-tokens",
        longest * kPageTokens, format_bytes(longest * costs_.page + costs_.state),
        pages_beside(1) * kPageTokens);
  }
  // States must leave pages for the longest sequence, and for as many of the mean length.
  const Index mean = total / std::ssize(requests);
  Index sequences = std::min(kMaxSequences, std::ssize(requests));
  while (costs_.state > 0 && pages_beside(sequences) < std::max(longest, sequences * mean)) {
    --sequences;
  }
  // A power of two, so that a growing chat seldom loses its prefix cache.
  const std::uint64_t wanted = longest * sequences;
  const Index pages = std::min(static_cast<Index>(std::bit_ceil(wanted)), pages_beside(sequences));
  return {pages, sequences, pages_beside(sequences + kSpareStates) >= pages ? kSpareStates : 0};
}

Scheduler& Generator::scheduler_for(const SchedulerLimits& limits) {
  if (scheduler_ && scheduler_->limits().pages >= limits.pages &&
      scheduler_->limits().sequences >= limits.sequences) {
    return *scheduler_;
  }
  scheduler_.emplace(spec_, decoder_, backend_, limits);
  held_bytes_ =
      limits.pages * costs_.page + (limits.sequences + limits.spare_states) * costs_.state;
  claim_ = budget_.claim(held_bytes_);
  return *scheduler_;
}

void Generator::generate(std::span<const GenerationRequest> requests, const ActiveAdapter& adapter,
                         OnEvent on_event, FunctionRef<void()> before_step) try {
  const Index vocabulary =
      adapter.weights != nullptr ? adapter.weights->vocabulary() : spec_.vocabulary;
  for (std::size_t index = 0; index < requests.size(); ++index)
    check(requests[index], index, vocabulary);
  if (requests.empty()) return;
  Scheduler& scheduler = scheduler_for(limits_for(requests));
  const auto check_weights = [this] { check_weights_(); };
  for (Index next = 0; next < std::ssize(requests) || scheduler.running() + scheduler.waiting() > 0;
       scheduler.step(check_weights)) {
    before_step();
    // Before a step too, since reading a file that was cut short ends the process.
    check_weights();
    for (; next < std::ssize(requests) && scheduler.waiting() < kMaxSequences; ++next) {
      const auto& [prompt, settings] = requests[next];
      scheduler.add({std::make_shared<ListedAnswer>(requests[next], next, on_event),
                     {prompt.begin(), prompt.end()},
                     max_length(std::ssize(prompt), settings->sampling),
                     adapter});
    }
  }
} catch (...) {
  scheduler_.reset();
  throw;
}

}  // namespace graft
