#include "data/batch_source.h"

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
  // The longest first, each to the part that has the fewest tokens.
  RowList places(rows.size());
  std::iota(places.begin(), places.end(), 0);
  const auto tokens = [&](std::int64_t place) { return data.size(rows[place]).tokens; };
  std::ranges::stable_sort(places, std::greater(), tokens);
  std::vector<std::int64_t> loads(parts);
  RowList own;
  for (const std::int64_t place : places) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += tokens(place);
    if (lightest - loads.begin() == part) own.push_back(place);
  }
  std::ranges::sort(own);
  for (std::int64_t& place : own) place = rows[place];
  return own;
}

Groups Groups::of(const Dataset& data, std::span<const std::int64_t> rows) {
  Groups groups{&data, {rows.begin(), rows.end()}};
  for (const std::int64_t row : rows) groups.targets.push_back(data.size(row).targets);
  return groups;
}

Groups Groups::by_file_row(const Dataset& data) {
  Groups groups{&data, all_rows(data), std::vector<Index>(data.file_rows())};
  for (const std::int64_t row : groups.rows)
    groups.targets[data.file_row(row)] += data.size(row).targets;
  return groups;
}

EpochSource::EpochSource(const Dataset& data, RowList rows, std::int64_t batch_size, bool shuffle,
                         std::uint64_t seed)
    : data_(data),
      rows_(std::move(rows)),
      batch_size_(std::min<std::int64_t>(batch_size, std::ssize(rows_))),
      shuffle_(shuffle),
      seed_(hash_text("row order", seed)) {}

Groups EpochSource::batch(std::int64_t step) {
  if (const std::int64_t epoch = step / steps_per_epoch(); shuffle_ && epoch != epoch_) {
    std::ranges::sort(rows_);
    shuffle(rows_, derive_key(seed_, epoch));
    epoch_ = epoch;
  }
  const std::int64_t first = step % steps_per_epoch() * batch_size_;
  return Groups::of(data_, rows().subspan(first, std::min(batch_size_, std::ssize(rows_) - first)));
}

}  // namespace graft
