#include "generate/scheduler.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace graft {

Scheduler::Scheduler(const ModelSpec& spec, Decoder& decoder, Backend& backend,
                     const SchedulerLimits& limits)
    : spec_(spec),
      decoder_(decoder),
      backend_(backend),
      limits_(limits),
      has_states_(KvCache::costs(spec, backend).state > 0),
      cache_(spec, backend, limits.pages, limits.sequences + limits.spare_states) {}

void Scheduler::add(SequenceRequest request) {
  const Index length = std::ssize(request.tokens);
  ensure(length > 0 && length < request.max_length &&
             pages_for(request.max_length - 1) <= limits_.pages,
         "a sequence to have tokens, and to fit the KV cache by itself");
  waiting_.push_back({std::move(request), length});
}

void Scheduler::step(FunctionRef<void()> check_batch) {
  for (Sequence& sequence : running_) sequence.ended = sequence.owner->abandoned();
  std::erase_if(waiting_, [](const Sequence& sequence) { return sequence.owner->abandoned(); });
  clear_out();

  schedule_decode();
  const bool decodes = std::ranges::any_of(running_, &Sequence::scheduled);
  Budget budget{decodes ? limits_.prefill_tokens_beside_decode : kMaxBatchedTokens};
  for (Sequence& sequence : running_) {
    if (sequence.scheduled == 0) schedule_prefill(sequence, budget);
  }
  admit_waiting(budget);

  scheduled_.clear();
  for (Sequence& sequence : running_) {
    if (sequence.scheduled > 0) scheduled_.push_back(&sequence);
  }
  // An adapter's tokens lie together. No address decides the order, so that a run can be repeated.
  std::ranges::stable_sort(scheduled_, {}, [](const Sequence* sequence) {
    return std::tuple(sequence->adapter.weights != nullptr, sequence->adapter.digest);
  });
  for (std::span<Sequence* const> left = scheduled_; !left.empty();) {
    const auto has_other_weights = [own = left.front()->adapter.weights](const Sequence* other) {
      return other->adapter.weights != own;
    };
    const std::size_t count = std::ranges::find_if(left, has_other_weights) - left.begin();
    run_batch(left.first(count), check_batch);
    left = left.subspan(count);
  }
  clear_out();
}

PrefixCache::Prefix Scheduler::start_of(const Sequence& sequence) const {
  return {sequence.adapter.digest, sequence.cache_scope,
          spec_.long_rope.applies_to(std::ssize(sequence.tokens))};
}

void Scheduler::release(Sequence& sequence) {
  // The last page first, since it is of no use without those before it.
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) {
    prefixes_.release(sequence.pages.back());
  }
  if (const auto row = std::exchange(sequence.state_row, std::nullopt)) {
    prefixes_.release_state(*row);
  }
}

void Scheduler::preempt(Sequence& sequence) {
  release(sequence);
  sequence.cached = sequence.scheduled = 0;
  waiting_.push_front(std::exchange(sequence, {}));
  sequence.ended = true;
}

void Scheduler::clear_out() {
  for (Sequence& sequence : running_) {
    if (sequence.ended) release(sequence);
  }
  std::erase_if(running_, [](const Sequence& sequence) { return sequence.ended; });
}

void Scheduler::schedule_decode() {
  for (std::size_t i = 0; i < running_.size(); ++i) {
    if (running_[i].left() > 1) continue;
    const bool is_full = std::ssize(running_[i].pages) * kPageTokens == running_[i].cached;
    while (is_full && prefixes_.available_pages() == 0 && i < running_.size()) {
      preempt(running_.back());
      running_.pop_back();
      ++totals_.preemptions;
    }
    if (i == running_.size()) return;
    if (is_full) running_[i].pages.push_back(prefixes_.take());
    running_[i].scheduled = 1;
  }
}

void Scheduler::schedule_prefill(Sequence& sequence, Budget& budget) const {
  Index count = std::min(sequence.left(), budget.tokens);
  for (const Index landmark : sequence.landmarks) {
    if (landmark > sequence.cached) count = std::min(count, landmark - sequence.cached);
  }
  if (sequence.is_scoring()) {
    count = std::min(count, budget.scored);
    budget.scored -= count;
  }
  budget.tokens -= count;
  sequence.scheduled = count;
}

void Scheduler::admit_waiting(Budget& budget) {
  auto next = waiting_.begin();
  // Looking further would cost more than the sequences that wait for a prefix can save.
  Index looks = 2 * limits_.sequences;
  for (; next != waiting_.end() && running() < limits_.sequences && budget.tokens > 0 && looks > 0;
       --looks) {
    // The last token must run, for its logits.
    const Index reusable = next->is_scoring() ? next->scored : std::ssize(next->tokens) - 1;
    std::vector<PrefixCache::Page> known =
        prefixes_.find(start_of(*next), std::span(next->tokens).first(reusable));
    const Index next_page_end = (std::ssize(known) + 1) * kPageTokens;
    if (next_page_end <= reusable && is_being_prefilled(*next, next_page_end)) {
      ++next;
      continue;
    }
    if (!admit(*next, std::move(known))) return;
    schedule_prefill(running_.emplace_back(std::move(*next)), budget);
    next = waiting_.erase(next);
  }
}

// Whether another sequence is about to put the first `length` tokens in the KV cache.
bool Scheduler::is_being_prefilled(const Sequence& sequence, Index length) const {
  const auto start = std::span(sequence.tokens).first(length);
  return std::ranges::any_of(running_, [&](const Sequence& other) {
    return other.cached < length && length <= std::ssize(other.tokens) &&
           start_of(other) == start_of(sequence) &&
           std::ranges::equal(start, std::span(other.tokens).first(length));
  });
}

bool Scheduler::admit(Sequence& sequence, std::vector<PrefixCache::Page> known) {
  const Index length = std::ssize(sequence.tokens);
  if (has_states_) {
    sequence.landmarks = {std::ssize(known) * kPageTokens,
                          (length - 1) / kPageTokens * kPageTokens};
    while (!known.empty() && !prefixes_.has_state_after(known.back())) known.pop_back();
  }
  const auto is_held = [&](PrefixCache::Page page) { return prefixes_.is_held(page); };
  if (pages_for(length) - std::ranges::count_if(known, is_held) > prefixes_.available_pages()) {
    return false;
  }

  const auto state = known.empty() ? std::nullopt : prefixes_.state_after(known.back());
  // If that takes the kept state's own row, the sequence simply inherits it.
  sequence.state_row = prefixes_.take_state();
  if (state) cache_.copy_state(backend_, *state, sequence.state_row.value());
  for (const PrefixCache::Page page : known) prefixes_.hold(page);
  sequence.prefix = known.empty() ? start_of(sequence) : prefixes_.after(known.back());
  sequence.cached = std::ssize(known) * kPageTokens;
  sequence.pages = std::move(known);
  while (std::ssize(sequence.pages) < pages_for(length)) sequence.pages.push_back(prefixes_.take());

  if (std::exchange(sequence.has_started, true)) return true;
  totals_.prompt_tokens += length;
  totals_.cached_prompt_tokens += sequence.cached;
  sequence.owner->started(sequence.cached);
  return true;
}

void Scheduler::add_draws(const Sequence& sequence) {
  for (Index position = sequence.cached; position < sequence.scoring_end(); ++position) {
    predictions_.add(Draw{.best_count = sequence.prompt_best_count.value(),
                          .given = sequence.tokens[position + 1]});
  }
  if (sequence.scheduled == sequence.left()) predictions_.add(sequence.owner->draw());
}

void Scheduler::run_batch(std::span<Sequence* const> sequences, FunctionRef<void()> check_batch) {
  batch_.clear();
  predictions_.clear();
  batch_.cache = cache_.blocks();
  for (const Sequence* sequence : sequences) {
    batch_.adapter = sequence->adapter.loras;
    batch_.add_cached(sequence->tokens, sequence->cached, sequence->scheduled, sequence->pages,
                      sequence->state_row.value());
    if (sequence->is_scoring()) batch_.output_last_span();

    add_draws(*sequence);
  }
  predictions_.sample(decoder_.logits(batch_, sequences.front()->adapter.weights));
  check_batch();
  for (Sequence* sequence : sequences) {
    const Index before = sequence->cached;
    const Index scoring_end = sequence->scoring_end();
    sequence->cached += std::exchange(sequence->scheduled, 0);
    publish(*sequence, before);
    for (Index position = before; position < scoring_end; ++position) {
      const Prediction prediction = predictions_.next();
      // A preempted sequence prefills some tokens again.
      if (position < sequence->scored) continue;
      ++sequence->scored;
      sequence->owner->score(prediction);
    }
    if (sequence->left() == 0) append_token(*sequence, predictions_.next());
  }
}

void Scheduler::publish(Sequence& sequence, Index before) {
  for (Index index = before / kPageTokens; index < sequence.cached / kPageTokens; ++index) {
    const PrefixCache::Page page =
        prefixes_.publish(sequence.pages[index], sequence.prefix,
                          std::span(sequence.tokens).subspan(index * kPageTokens));
    sequence.prefix = prefixes_.after(page);
    const Index end = (index + 1) * kPageTokens;
    if (end != sequence.cached || std::ranges::count(sequence.landmarks, end) == 0) continue;
    if (prefixes_.has_state_after(page)) continue;
    if (const auto row = prefixes_.take_state()) {
      cache_.copy_state(backend_, sequence.state_row.value(), *row);
      prefixes_.keep_state(page, *row);
    }
  }
}

void Scheduler::append_token(Sequence& sequence, const Prediction& prediction) {
  const bool last = std::ssize(sequence.tokens) + 1 == sequence.max_length;
  const std::optional<TokenId> token = sequence.owner->next(prediction, last);
  ++totals_.generated_tokens;
  sequence.ended = last || !token;
  if (sequence.ended) return;
  sequence.tokens.push_back(token.value());
  // Other frequencies change every layer's keys and values, so the sequence starts again.
  if (start_of(sequence).long_rope != sequence.prefix.long_rope) preempt(sequence);
}

}  // namespace graft
