#include "data/shared_prefixes.h"

#include <algorithm>

namespace graft {
namespace {

// Gathering a sequence has its cost, so a short prefix is not worth it.
constexpr Index kFewestTokens = 8;
constexpr Index kSmallestShare = 16;

// Those that reach the head belong to one row alone.
Index tokens_before_outputs(const LabelledSequence& sequence) {
  const auto is_label = [](TokenId label) { return label != kNoLabel; };
  return std::find_if(sequence.labels.begin() + 1, sequence.labels.end(), is_label) -
         sequence.labels.begin() - 1;
}

}  // namespace

SharedPrefixes::SharedPrefixes(const Dataset& data, std::span<const std::int64_t> rows,
                               Index length_divide) {
  for (const std::int64_t row : rows) {
    for (LabelledSequence& sequence : data.read(row)) {
      const Index length = predicting_tokens(sequence.labels);
      entries_.push_back({std::move(sequence), length});
    }
  }
  const auto is_long = [=](const Entry& entry) {
    return std::ssize(entry.sequence.tokens) > length_divide;
  };
  std::ranges::stable_sort(entries_, [&](const Entry& left, const Entry& right) {
    return is_long(left) != is_long(right) ? is_long(right)
                                           : left.sequence.tokens < right.sequence.tokens;
  });
  for (std::size_t i = 1; i < entries_.size(); ++i) {
    const Entry& before = entries_[i - 1];
    Entry& entry = entries_[i];
    const std::vector<TokenId>& tokens = entry.sequence.tokens;
    const Index alike = std::ranges::mismatch(tokens, before.sequence.tokens).in1 - tokens.begin();
    const Index shared = std::min({alike, before.length, tokens_before_outputs(entry.sequence)});
    const bool pays = shared >= std::max(kFewestTokens, entry.length / kSmallestShare);
    if (pays && is_long(entry) == is_long(before)) entry.shared = shared;
  }
}

Index SharedPrefixes::longest() const {
  return entries_.empty() ? 0 : std::ranges::max_element(entries_, {}, &Entry::shared)->shared;
}

Index SharedPrefixes::distinct_tokens() const {
  Index tokens = 0;
  for (const Entry& entry : entries_) tokens += entry.length - entry.shared;
  return tokens;
}

Index SharedPrefixes::count_micro_batches(Index max_tokens) const {
  Index passes = 0;
  Index size = 0;
  for (const Entry& entry : entries_) {
    size += entry.length - entry.shared;
    if (passes > 0 && size <= max_tokens) continue;
    ++passes;
    size = entry.length;
  }
  return passes;
}

void SharedPrefixes::for_each_micro_batch(Index max_tokens, Batch& batch,
                                          FunctionRef<void()> run) const {
  // The smallest limit that needs no more passes makes them about equal.
  const Index passes = count_micro_batches(max_tokens);
  for (Index too_small = 0; max_tokens - too_small > 1;) {
    const Index middle = too_small + (max_tokens - too_small) / 2;
    (count_micro_batches(middle) <= passes ? max_tokens : too_small) = middle;
  }
  batch.clear();
  for (const auto& [sequence, length, shared] : entries_) {
    if (batch.size() > 0 && batch.size() + length - shared > max_tokens) {
      run();
      batch.clear();
    }
    batch.add_labelled(sequence.tokens, sequence.labels, 0, batch.size() > 0 ? shared : 0);
  }
  if (batch.size() > 0) run();
}

}  // namespace graft
