#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "generate/predictions.h"
#include "generate/prefix_cache.h"
#include "model/decoder.h"
#include "runtime/weight_set.h"

namespace graft {

/// Whoever a sequence is generated for. It is called on the thread that steps.
class SequenceOwner {
 public:
  virtual ~SequenceOwner() = default;

  /// What `next` wants drawn. Nothing if it will fetch the logits and choose for itself.
  virtual std::optional<Draw> draw() const = 0;
  /// The next token, or nothing to end the sequence. With `last`, it ends either way.
  virtual std::optional<TokenId> next(const Prediction& prediction, bool last) = 0;

  /// If the request asks for them: the scores of each of the prompt's tokens but the first.
  virtual void score(const Prediction& /*prediction*/) {}
  /// That many of the prompt's tokens were in the KV cache.
  virtual void started(Index /*cached*/) {}
  /// Ends the sequence before the next step.
  virtual bool abandoned() const { return false; }
};

struct SequenceRequest {
  std::shared_ptr<SequenceOwner> owner;
  /// Not empty, and within the vocabulary.
  std::vector<TokenId> tokens;
  /// With the last new token, which is only predicted. The rest must fit the KV cache.
  Index max_length = 0;
  /// What it points to must live as long as `owner`.
  ActiveAdapter adapter;
  /// If set, the prompt's tokens are scored, each with that many of the most likely.
  std::optional<Index> prompt_best_count;
  /// Only sequences of the same scope share prefixes, since a hit tells what another has sent.
  Digest cache_scope{};
};

struct SchedulerLimits {
  Index pages = 0;
  Index sequences = 0;
  /// Rows of recurrent states beyond the sequences' own, which make prefixes of such models
  /// reusable.
  Index spare_states = 0;
  /// The most prefill tokens in a step that also decodes, since they delay that.
  Index prefill_tokens_beside_decode = 512;
};

/// Continuous batching with chunked prefill: each step decodes one token of every running sequence,
/// and fills up with prefill. When the KV cache runs out of pages, the youngest sequence is
/// preempted, and is prefilled again later.
class Scheduler {
 public:
  static constexpr Index kMaxBatchedTokens = 512;
  /// Each is a row of logits.
  static constexpr Index kScoredTokens = 64;

  struct Totals {
    Index prompt_tokens = 0;
    Index cached_prompt_tokens = 0;
    Index generated_tokens = 0;
    Index preemptions = 0;
  };

  /// All three must outlive it.
  Scheduler(const ModelSpec& spec, Decoder& decoder, Backend& backend,
            const SchedulerLimits& limits);

  const SchedulerLimits& limits() const { return limits_; }
  Index running() const { return std::ssize(running_); }
  Index waiting() const { return std::ssize(waiting_); }
  Index held_pages() const { return prefixes_.held_pages(); }
  const Totals& totals() const { return totals_; }

  void add(SequenceRequest request);

  /// After an exception the scheduler is of no further use. `check_batch` is called after each
  /// pass, before any owner sees its results, and may throw.
  void step(FunctionRef<void()> check_batch = [] {});

 private:
  struct Sequence : SequenceRequest {
    Index prompt_length = 0;
    /// How many tokens have been through the model, and how many more the step takes.
    Index cached = 0;
    Index scheduled = 0;
    /// How many of the prompt's positions the owner has the scores of.
    Index scored = 0;
    std::vector<PrefixCache::Page> pages;
    PrefixCache::Prefix prefix;
    std::optional<PrefixCache::StateRow> state_row;
    /// Where its recurrent state is worth keeping: where it parts from earlier prompts, and at the
    /// end of its own last full page.
    std::array<Index, 2> landmarks{};
    bool has_started = false;
    bool ended = false;

    Index left() const { return std::ssize(tokens) - cached; }
    bool is_scoring() const { return prompt_best_count && scored + 1 < prompt_length; }
    /// The step gives logits that score the prompt for the positions from `cached` up to this.
    Index scoring_end() const {
      return is_scoring() ? std::min(cached + scheduled, std::ssize(tokens) - 1) : cached;
    }
  };

  struct Budget {
    Index tokens = 0;
    Index scored = kScoredTokens;
  };

  PrefixCache::Prefix start_of(const Sequence& sequence) const;
  void release(Sequence& sequence);
  void preempt(Sequence& sequence);
  void clear_out();

  void schedule_decode();
  void schedule_prefill(Sequence& sequence, Budget& budget) const;
  void admit_waiting(Budget& budget);
  bool is_being_prefilled(const Sequence& sequence, Index length) const;
  bool admit(Sequence& sequence, std::vector<PrefixCache::Page> known);

  void add_draws(const Sequence& sequence);
  void run_batch(std::span<Sequence* const> sequences, FunctionRef<void()> check_batch);
  void publish(Sequence& sequence, Index before);
  void append_token(Sequence& sequence, const Prediction& prediction);

  const ModelSpec& spec_;
  Decoder& decoder_;
  Backend& backend_;
  SchedulerLimits limits_;
  bool has_states_;
  KvCache cache_;
  PrefixCache prefixes_{cache_};
  /// Each in the order of age.
  std::vector<Sequence> running_;
  std::deque<Sequence> waiting_;
  std::vector<Sequence*> scheduled_;
  Batch batch_;
  Predictions predictions_{backend_};
  Totals totals_;
};

}  // namespace graft
