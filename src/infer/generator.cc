#include "infer/generator.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/units.h"

namespace graft {
namespace {

constexpr Index kMaxSequences = 96;
constexpr Index kPassTokens = 512;
// A cache's rows have 32-bit numbers.
constexpr Index kMaxPages = (Index{1} << 31) / kPageTokens;

Index pages_for(Index tokens) { return ceil_div(tokens, kPageTokens); }

}  // namespace

Generator::Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend, Index cache_bytes)
    : spec_(spec),
      decoder_(decoder),
      backend_(backend),
      cache_bytes_(cache_bytes),
      costs_(PagedCache::costs(spec, backend.compute_type())) {}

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

void Generator::size_cache(std::span<const PromptTokens> prompts, const SamplingOptions& sampling) {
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
  if (cache_ && cache_->pages().capacity() >= pages &&
      cache_->state_rows().capacity() >= sequences) {
    return;
  }
  previous_ = {};
  cache_.emplace(spec_, backend_, pages, costs_.state > 0 ? sequences : kMaxSequences);
}

Index Generator::pages_beside(Index sequences) const {
  const Index left = cache_bytes_ - sequences * costs_.state;
  if (left < 0) return 0;
  return costs_.page == 0 ? kMaxPages : std::min(left / costs_.page, kMaxPages);
}

void Generator::release(Sequence& sequence, Index keep_pages) {
  for (; std::ssize(sequence.pages) > keep_pages; sequence.pages.pop_back()) {
    cache_->pages().give_back(sequence.pages.back());
  }
  if (keep_pages > 0 || !sequence.state_row) return;
  cache_->state_rows().give_back(*sequence.state_row);
  sequence.state_row.reset();
}

bool Generator::same_rope(Index length, Index other) const {
  return spec_.long_rope.applies_to(length) == spec_.long_rope.applies_to(other);
}

void Generator::inherit_prefix(Sequence& sequence) {
  const Index common =
      std::ranges::mismatch(sequence.tokens, previous_.tokens).in1 - sequence.tokens.begin();
  sequence.cached = std::min({common, previous_.cached, std::ssize(sequence.tokens) - 1});
  if (!same_rope(previous_.cached, std::ssize(sequence.tokens))) sequence.cached = 0;
  // A recurrent state cannot forget its last tokens.
  if (costs_.state > 0 && sequence.cached < previous_.cached) sequence.cached = 0;
  release(previous_, pages_for(sequence.cached));
  sequence.state_row = previous_.state_row;
  sequence.pages = std::exchange(previous_, {}).pages;
}

void Generator::fill_batch(std::span<Sequence> running) {
  batch_.clear();
  batch_.cache = cache_->blocks();
  // Sequences are in order of age, so those that are generating come before any prompt. Only the
  // last one that gets a turn can be left unfinished.
  for (Sequence& sequence : running) {
    const Index left = std::ssize(sequence.tokens) - sequence.cached;
    const Index count = std::min(left, kPassTokens - batch_.size());
    if (count == 0) break;
    while (std::ssize(sequence.pages) < pages_for(sequence.cached + count)) {
      sequence.pages.push_back(cache_->pages().take());
    }
    if (!sequence.state_row) sequence.state_row = cache_->state_rows().take();
    batch_.add_cached(sequence.tokens, sequence.cached, count, sequence.pages, *sequence.state_row);
    sequence.cached += count;
  }
}

void Generator::generate(std::span<const PromptTokens> prompts, const SamplingOptions& sampling,
                         OnToken on_token) try {
  Sampler sampler(sampling);
  for (std::size_t index = 0; index < prompts.size(); ++index) check(prompts[index], index);
  if (prompts.empty()) return;
  size_cache(prompts, sampling);

  std::vector<Sequence> running;
  std::size_t next = 0;
  // A sequence is admitted only with room for its greatest length, so none is ever evicted.
  Index unpromised = cache_->pages().capacity();
  const Index most_running = cache_->state_rows().capacity();
  while (next < prompts.size() || !running.empty()) {
    for (; next < prompts.size() && std::ssize(running) < most_running; ++next) {
      const Index length = max_length(prompts[next], sampling);
      if (pages_for(length) > unpromised) break;
      unpromised -= pages_for(length);
      running.push_back({next, {prompts[next].begin(), prompts[next].end()}, length});
      if (next == 0) inherit_prefix(running.back());
    }
    fill_batch(running);
    std::span<const float> logits = decoder_.logits(batch_);
    for (Sequence& sequence : running) {
      if (sequence.cached < std::ssize(sequence.tokens)) break;
      const std::uint64_t key =
          derive_key(derive_key(sampling.seed, sequence.prompt), sequence.tokens.size());
      sequence.tokens.push_back(sampler.choose(logits.first(spec_.vocabulary), key));
      logits = logits.subspan(spec_.vocabulary);
      const bool last = std::ssize(sequence.tokens) == sequence.max_length;
      sequence.ended = !on_token(sequence.prompt, sequence.tokens.back(), last) || last;
      if (!sequence.ended) {
        // Other frequencies change every layer's keys and values, so the sequence starts again.
        if (!same_rope(sequence.cached, std::ssize(sequence.tokens))) sequence.cached = 0;
        continue;
      }
      unpromised += pages_for(sequence.max_length);
      if (prompts.size() == 1) {
        previous_ = sequence;
      } else {
        release(sequence, 0);
      }
    }
    std::erase_if(running, [](const Sequence& sequence) { return sequence.ended; });
  }
} catch (...) {
  // The running sequences' pages are lost with them.
  previous_ = {};
  cache_.reset();
  throw;
}

}  // namespace graft
