#pragma once

#include <span>
#include <vector>

#include "data/dataset.h"
#include "ops/batch.h"
#include "platform/arithmetic.h"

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

/// Groups of sequences that stay together, on a rank and in an objective's eyes: the turns of a
/// conversation, the sides of a pair, a prompt's rollouts. Each is one or more of a dataset's rows.
struct Groups {
  /// A group for each row.
  static Groups of(const Dataset& data, std::span<const std::int64_t> rows);
  /// A group for each row of the file, which is empty if that was dropped.
  static Groups by_file_row(const Dataset& data);

  const Dataset* data = nullptr;
  RowList rows;
  /// Each group's trained tokens, which follow one another through the rows.
  std::vector<Index> targets;
};

/// Gives each optimizer step its batch. That is a function of the step, so resuming needs no state.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  virtual std::span<const std::int64_t> rows() const = 0;
  virtual std::int64_t steps_per_epoch() const = 0;
  /// `step` counts from 0.
  virtual Groups batch(std::int64_t step) = 0;
};

/// Takes some rows of a dataset, from files or from memory, in a new order for each epoch.
class EpochSource final : public BatchSource {
 public:
  EpochSource(const Dataset& data, RowList rows, std::int64_t batch_size, bool shuffle,
              std::uint64_t seed);

  std::span<const std::int64_t> rows() const override { return rows_; }
  std::int64_t steps_per_epoch() const override { return ceil_div(std::ssize(rows_), batch_size_); }
  Groups batch(std::int64_t step) override;

 private:
  const Dataset& data_;
  RowList rows_;
  std::int64_t batch_size_;
  bool shuffle_;
  std::uint64_t seed_;
  std::int64_t epoch_ = -1;
};

}  // namespace graft
