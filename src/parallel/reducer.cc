#include "parallel/reducer.h"

#include <algorithm>

namespace graft {

Reducer::Reducer(Backend& backend, const RankGroup& group, Index capacity)
    : backend_(backend), group_(group), capacity_(capacity) {}

void Reducer::start(const Matrix& values, std::span<const Range> ranges, const Matrix& sums) {
  if (group_.alone()) {
    if (sums) copy_values(backend_, slice(values, ranges[0]), sums, true);
    return;
  }
  const Index longest = std::ranges::max(ranges, {}, &Range::count).count;
  for (Index done = 0; done < longest; done += capacity_) {
    const Index step = std::min(capacity_, longest - done);
    if (used_ + step > capacity_) finish();
    const auto window = [&](Range range) {
      return Range{range.first + std::min(done, range.count),
                   overlap({done, step}, {0, range.count}).count};
    };
    const Range own = window(ranges[group_.rank]);
    sent_.clear();
    received_.clear();
    for (int rank = 0; rank < group_.size; ++rank) {
      const bool is_other = rank != group_.rank;
      const Index row = rank < group_.rank ? rank : rank - 1;
      sent_.push_back(is_other ? window(ranges[rank]) : Range{});
      received_.push_back(is_other ? Range{row * own.count, own.count} : Range{});
    }
    std::byte* inbox = inbox_.get() + float_bytes(DType::F32, used_ * (group_.size - 1));
    rounds_.push_back({group_.comm->all_to_all(values.data, sent_, inbox, received_, sizeof(float)),
                       slice(values, own),
                       Matrix::dense(inbox, DType::F32, group_.size - 1, own.count),
                       slice(sums, {own.first - ranges[group_.rank].first, own.count})});
    used_ += step;
  }
}

void Reducer::finish() {
  for (const Round& round : rounds_) {
    group_.comm->wait(round.ticket);
    const auto of = [&](int rank) {
      if (rank == group_.rank) return round.own;
      return round.others.row_range(rank < group_.rank ? rank : rank - 1, 1);
    };
    for (int rank = 1; rank < group_.size; ++rank) copy_values(backend_, of(rank), of(0), true);
    if (round.sums) {
      copy_values(backend_, of(0), round.sums, true);
    } else if (group_.rank > 0) {
      copy_values(backend_, of(0), round.own);
    }
  }
  rounds_.clear();
  used_ = 0;
}

std::span<const Range> Reducer::even_ranges(Index count, Index unit) {
  even_.clear();
  for (int rank = 0; rank < group_.size; ++rank) {
    const Range part = even_part(count, group_.size, rank);
    even_.push_back({part.first * unit, part.count * unit});
  }
  return even_;
}

void Reducer::start(const Matrix& values) { start(values, even_ranges(values.cols, 1), {}); }

Ticket Reducer::spread(const Matrix& values) {
  const std::span<const Range> bytes = even_ranges(values.cols, sizeof(float));
  return group_.comm->all_gather(values.data + bytes[group_.rank].first, values.data, bytes);
}

}  // namespace graft
