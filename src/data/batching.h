#pragma once

#include <span>
#include <vector>

#include "base/function_ref.h"
#include "data/dataset.h"
#include "ops/batch.h"

namespace graft {

/// Indices of a dataset's rows.
using RowList = std::vector<std::int64_t>;

RowList all_rows(const Dataset& data);

/// The sums of the rows' sizes, and their longest sequence.
RowSize total_size(const Dataset& data, std::span<const std::int64_t> rows);

/// Takes a seeded random `count` of `rows` out of it. Both lists keep their order.
RowList hold_out(RowList& rows, std::int64_t count, std::uint64_t seed);

/// The rows that one of `parts` takes, in their order, so that each has about as many tokens.
RowList deal_rows(const Dataset& data, std::span<const std::int64_t> rows, int parts, int part);

/// Which rows each optimizer step takes. It is a function of the step, so resuming needs no state.
class RowOrder {
 public:
  RowOrder(RowList rows, std::int64_t batch_size, bool shuffle, std::uint64_t seed);

  std::span<const std::int64_t> rows() const { return rows_; }
  std::int64_t steps_per_epoch() const;

  /// `step` counts from 0. The result lasts until the next call.
  std::span<const std::int64_t> rows_of_step(std::int64_t step);

 private:
  RowList rows_;
  std::int64_t batch_size_;
  bool shuffle_;
  std::uint64_t seed_;
  std::int64_t epoch_ = -1;
};

/// Fills `batch` with the rows' sequences, in order, and calls `run` for each pass. Passes are of
/// about equal size and at most `max_tokens`; a longer sequence runs alone. `key` seeds dropout.
void for_each_micro_batch(const Dataset& data, std::span<const std::int64_t> rows, Index max_tokens,
                          std::uint64_t key, Batch& batch, FunctionRef<void()> run);

}  // namespace graft
