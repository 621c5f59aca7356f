#include "ops/batch.h"

#include <algorithm>

#include "platform/error.h"

namespace graft {

Index predicting_tokens(std::span<const TokenId> labels) {
  Index length = std::ssize(labels) - 1;
  while (length > 0 && labels[length] == kNoLabel) --length;
  return std::max<Index>(length, 0);
}

void Batch::clear() {
  tokens.clear();
  positions.clear();
  spans.clear();
  sequence_lengths.clear();
  earlier_tokens.clear();
  sequence_rows.clear();
  output_rows.clear();
  labels.clear();
  cache_rows.clear();
  segments.clear();
  token_keys.clear();
  output_keys.clear();
}

void Batch::add_labelled(std::span<const TokenId> sequence,
                         std::span<const TokenId> sequence_labels, std::uint64_t key,
                         Index shared) {
  const Index predicting = predicting_tokens(sequence_labels);
  if (predicting == 0) return;
  const Index length = whole_sequences ? std::ssize(sequence) : predicting;
  const Index before = spans.empty() ? 0 : spans.back().key_count();
  ensure(shared <= before && shared < predicting, "a shared prefix to lie within both sequences");
  begin_segment();
  ensure(shared == 0 || segments.back().tokens.count > 0, "a shared prefix to have one adapter");
  const Index first_before = std::ssize(sequence_rows) - before;
  for (Index position = 0; position < shared; ++position) {
    const std::int32_t row = sequence_rows[first_before + position];
    ensure(tokens[row] == sequence[position] && sequence_labels[position + 1] == kNoLabel,
           "shared tokens to be the same, and to predict nothing");
    sequence_rows.push_back(row);
  }
  spans.push_back({.begin = size(),
                   .length = length - shared,
                   .past = shared,
                   .earlier_pasts = first_before + before - size()});
  earlier_tokens.emplace_back();
  sequence_lengths.push_back(std::ssize(sequence));
  for (auto position = static_cast<std::int32_t>(shared); position < length; ++position) {
    sequence_rows.push_back(static_cast<std::int32_t>(size()));
    token_keys.push_back(derive_key(key, position));
    const TokenId label = position < predicting ? sequence_labels[position + 1] : kNoLabel;
    if (label != kNoLabel) {
      output_rows.push_back(static_cast<std::int32_t>(size()));
      output_keys.push_back(token_keys.back());
      labels.push_back(label);
    }
    tokens.push_back(sequence[position]);
    positions.push_back(position);
  }
  end_segment();
}

void Batch::add_cached(std::span<const TokenId> sequence, Index past, Index count, Indices pages,
                       Index state_row) {
  begin_segment();
  spans.push_back(
      {.begin = size(), .length = count, .past = past, .pages = pages, .state_row = state_row});
  earlier_tokens.push_back(sequence.first(past));
  sequence_lengths.push_back(std::ssize(sequence));
  for (Index position = past; position < past + count; ++position) {
    const Index row = pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
    tokens.push_back(sequence[position]);
    positions.push_back(static_cast<std::int32_t>(position));
    cache_rows.push_back(static_cast<std::int32_t>(row));
  }
  if (past + count == std::ssize(sequence))
    output_rows.push_back(static_cast<std::int32_t>(size() - 1));
  end_segment();
}

void Batch::output_last_span() {
  const Index begin = spans.back().begin;
  output_rows.erase(std::ranges::lower_bound(output_rows, begin), output_rows.end());
  for (Index row = begin; row < size(); ++row)
    output_rows.push_back(static_cast<std::int32_t>(row));
  end_segment();
}

void Batch::end_segment() {
  Segment& last = segments.back();
  last.tokens.count = size() - last.tokens.first;
  last.outputs.count = std::ssize(output_rows) - last.outputs.first;
}

void Batch::begin_segment() {
  if (!segments.empty() && segments.back().loras.data() == adapter.data()) return;
  segments.push_back({{size()}, {std::ssize(output_rows)}, adapter});
}

}  // namespace graft
