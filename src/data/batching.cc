#include "data/batching.h"

#include <algorithm>
#include <numeric>

#include "base/hash.h"
#include "platform/arithmetic.h"

namespace graft {
namespace {

// std::shuffle's result differs between standard libraries.
void shuffle(RowList& rows, std::uint64_t key) {
  Random random(key);
  for (std::size_t count = rows.size(); count > 1; --count) {
    std::swap(rows[count - 1], rows[random.below(count)]);
  }
}

}  // namespace

RowList all_rows(const Dataset& data) {
  RowList rows(data.rows());
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

RowSize total_size(const Dataset& data, std::span<const std::int64_t> rows) {
  RowSize total;
  for (const std::int64_t row : rows) {
    const RowSize size = data.size(row);
    total.tokens += size.tokens;
    total.targets += size.targets;
    total.longest_sequence = std::max(total.longest_sequence, size.longest_sequence);
    total.shortest_sequence = std::min(total.shortest_sequence, size.shortest_sequence);
  }
  return total;
}

RowList hold_out(RowList& rows, std::int64_t count, std::uint64_t seed) {
  shuffle(rows, hash_text("hold out", seed));
  RowList held(rows.end() - count, rows.end());
  rows.resize(rows.size() - count);
  std::ranges::sort(rows);
  std::ranges::sort(held);
  return held;
}

RowList deal_rows(const Dataset& data, std::span<const std::int64_t> rows, int parts, int part) {
  // The longest first, each to the part that has least.
  RowList places(rows.size());
  std::iota(places.begin(), places.end(), 0);
  const auto tokens = [&](std::int64_t place) { return data.size(rows[place]).tokens; };
  std::ranges::stable_sort(places, std::greater(), tokens);
  std::vector<std::int64_t> loads(parts);
  RowList own;
  for (const std::int64_t place : places) {
    const auto least = std::ranges::min_element(loads);
    *least += tokens(place);
    if (least - loads.begin() == part) own.push_back(place);
  }
  std::ranges::sort(own);
  for (std::int64_t& place : own) place = rows[place];
  return own;
}

RowOrder::RowOrder(RowList rows, std::int64_t batch_size, bool shuffle, std::uint64_t seed)
    : rows_(std::move(rows)),
      batch_size_(std::min<std::int64_t>(batch_size, std::ssize(rows_))),
      shuffle_(shuffle),
      seed_(hash_text("row order", seed)) {}

std::int64_t RowOrder::steps_per_epoch() const { return ceil_div(std::ssize(rows_), batch_size_); }

std::span<const std::int64_t> RowOrder::rows_of_step(std::int64_t step) {
  if (const std::int64_t epoch = step / steps_per_epoch(); shuffle_ && epoch != epoch_) {
    std::ranges::sort(rows_);
    shuffle(rows_, derive_key(seed_, epoch));
    epoch_ = epoch;
  }
  const std::int64_t first = step % steps_per_epoch() * batch_size_;
  return rows().subspan(first, std::min(batch_size_, std::ssize(rows_) - first));
}

void for_each_micro_batch(const Dataset& data, std::span<const std::int64_t> rows, Index max_tokens,
                          std::uint64_t key, Batch& batch, FunctionRef<void()> run) {
  const Index total = std::max<Index>(total_size(data, rows).tokens, 1);
  const Index fair_share = ceil_div(total, ceil_div(total, std::min(max_tokens, total)));
  batch.clear();
  for (const std::int64_t row : rows) {
    std::uint64_t sequence_key = derive_key(key, row);
    for (const LabelledSequence& sequence : data.read(row)) {
      const bool overflows = batch.size() + std::ssize(sequence.tokens) > max_tokens;
      if (batch.size() >= fair_share || (batch.size() > 0 && overflows)) {
        run();
        batch.clear();
      }
      batch.add_labelled(sequence.tokens, sequence.labels, sequence_key++);
    }
  }
  if (batch.size() > 0) run();
}

}  // namespace graft
