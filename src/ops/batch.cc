#include "ops/batch.h"

#include <algorithm>

namespace graft {

void Batch::clear() {
  tokens.clear();
  positions.clear();
  spans.clear();
  sequence_lengths.clear();
  earlier_tokens.clear();
  output_rows.clear();
  labels.clear();
  cache_rows.clear();
  adapters.clear();
  token_keys.clear();
  output_keys.clear();
}

void Batch::add_labelled(std::span<const TokenId> sequence,
                         std::span<const TokenId> sequence_labels, std::uint64_t key) {
  // The last labelled token, and any after it, predict nothing.
  Index length = std::ssize(sequence) - 1;
  while (length > 0 && sequence_labels[length] == kNoLabel) --length;
  if (length <= 0) return;
  const Index predicting = length;
  if (whole_sequences) length = std::ssize(sequence);
  spans.push_back({.begin = size(), .length = length});
  earlier_tokens.emplace_back();
  sequence_lengths.push_back(std::ssize(sequence));
  for (std::int32_t position = 0; position < length; ++position) {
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
}

void Batch::add_cached(std::span<const TokenId> sequence, Index past, Index count, Indices pages,
                       Index state_row) {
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
}

void Batch::output_last_span() {
  const Index begin = spans.back().begin;
  output_rows.erase(std::ranges::lower_bound(output_rows, begin), output_rows.end());
  for (Index row = begin; row < size(); ++row)
    output_rows.push_back(static_cast<std::int32_t>(row));
}

void Batch::adapt_last_span(std::span<const Lora> loras) {
  if (loras.empty()) return;
  const Index begin = spans.back().begin;
  const bool continues = !adapters.empty() && adapters.back().loras.data() == loras.data() &&
                         adapters.back().tokens.first + adapters.back().tokens.count == begin;
  if (!continues) {
    const Index first_output = std::ranges::lower_bound(output_rows, begin) - output_rows.begin();
    adapters.push_back({{begin}, {first_output}, loras});
  }
  AdapterRun& run = adapters.back();
  run.tokens.count = size() - run.tokens.first;
  run.outputs.count = std::ssize(output_rows) - run.outputs.first;
}

}  // namespace graft
