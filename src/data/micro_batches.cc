#include "data/micro_batches.h"

#include <algorithm>
#include <map>

#include "base/random.h"
#include "data/row_encoder.h"

namespace graft {
namespace {

// Gathering a sequence has its cost, so a short prefix is not worth it.
constexpr Index kMinSharedTokens = 8;
constexpr Index kMaxLengthOverPrefix = 16;

// Those that reach the head belong to one row alone.
Index tokens_before_outputs(const LabelledSequence& sequence) {
  const auto is_label = [](TokenId label) { return label != kNoLabel; };
  return std::find_if(sequence.labels.begin() + 1, sequence.labels.end(), is_label) -
         sequence.labels.begin() - 1;
}

}  // namespace

void MicroBatcher::add(const Groups& groups, std::span<const Lora> adapter, std::uint64_t key,
                       int ranks, int rank) {
  const Dataset& data = *groups.data;
  std::map<std::int64_t, Index> first_targets;
  for (const std::int64_t row : groups.rows) {
    first_targets[row] = std::exchange(targets_, targets_ + data.size(row).targets);
  }
  const std::size_t first = entries_.size();
  for (const std::int64_t row : deal_rows(data, groups.rows, ranks, rank)) {
    std::uint64_t sequence_key = derive_key(key, row);
    Range targets{first_targets[row]};
    for (LabelledSequence& sequence : data.read(row)) {
      targets = {targets.end(), count_targets(sequence)};
      const Index length = predicting_tokens(sequence.labels);
      entries_.push_back({std::move(sequence), adapter, sequence_key++, targets, length});
    }
  }
  if (length_divide_) share_prefixes(std::span(entries_).subspan(first));
}

// In sorted order each sequence shares the most with the one before. If none shares, they stay.
void MicroBatcher::share_prefixes(std::span<Entry> entries) const {
  const auto is_long = [this](const Entry& entry) {
    return std::ssize(entry.sequence.tokens) > length_divide_;
  };
  std::ranges::stable_sort(entries, [&](const Entry& left, const Entry& right) {
    return is_long(left) != is_long(right) ? is_long(right)
                                           : left.sequence.tokens < right.sequence.tokens;
  });
  for (std::size_t i = 1; i < entries.size(); ++i) {
    const Entry& before = entries[i - 1];
    Entry& entry = entries[i];
    const std::vector<TokenId>& tokens = entry.sequence.tokens;
    const Index alike = std::ranges::mismatch(tokens, before.sequence.tokens).in1 - tokens.begin();
    const Index shared = std::min({alike, before.length, tokens_before_outputs(entry.sequence)});
    const bool pays = shared >= std::max(kMinSharedTokens, entry.length / kMaxLengthOverPrefix);
    if (pays && is_long(entry) == is_long(before)) entry.shared = shared;
  }
  if (std::ranges::none_of(entries, &Entry::shared)) {
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.targets.first; });
  }
}

Index MicroBatcher::longest_prefix() const {
  return entries_.empty() ? 0 : std::ranges::max_element(entries_, {}, &Entry::shared)->shared;
}

Index MicroBatcher::distinct_tokens() const {
  Index tokens = 0;
  for (const Entry& entry : entries_) tokens += entry.length - entry.shared;
  return tokens;
}

Index MicroBatcher::count_shared_batches(Index max_tokens) const {
  Index count = 0;
  Index size = 0;
  for (const Entry& entry : entries_) {
    size += entry.length - entry.shared;
    if (count > 0 && size <= max_tokens) continue;
    ++count;
    size = entry.length;
  }
  return count;
}

MicroBatcher::Cut MicroBatcher::cut(Index max_tokens, const Batch& empty) const {
  const bool shares = longest_prefix() > 0;
  Index even_size = max_tokens;
  if (shares) {
    // The lowest limit that needs no more micro-batches makes them about equal.
    const Index count = count_shared_batches(max_tokens);
    for (Index too_small = 0; max_tokens - too_small > 1;) {
      const Index middle = too_small + (max_tokens - too_small) / 2;
      (count_shared_batches(middle) <= count ? max_tokens : too_small) = middle;
    }
  } else if (!entries_.empty()) {
    Index total = 0;
    for (const Entry& entry : entries_) total += std::ssize(entry.sequence.tokens);
    even_size = ceil_div(total, ceil_div(total, std::min(max_tokens, total)));
  }

  Cut cut;
  for (const auto& [sequence, adapter, key, targets, length, shared] : entries_) {
    const Index size = cut.batches.empty() ? even_size : cut.batches.back().size();
    const Index added = shares ? length - shared : std::ssize(sequence.tokens);
    if (size >= even_size || size + added > max_tokens) {
      cut.batches.push_back(empty);
      cut.targets.emplace_back();
    }
    Batch& batch = cut.batches.back();
    batch.adapter = adapter;
    batch.add_labelled(sequence.tokens, sequence.labels, key, batch.size() > 0 ? shared : 0);
    for (Index target = targets.first; target < targets.end(); ++target)
      cut.targets.back().push_back(target);
  }
  return cut;
}

}  // namespace graft
