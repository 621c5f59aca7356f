#pragma once

#include <vector>

#include "comm/communicator.h"
#include "parallel/flat_values.h"

namespace graft {

/// Reduce-scatter: sums f32 values over a group, each rank its own range. The sum runs over the
/// ranks in order, so a value's result does not depend on which range it falls in. Open MPI's own
/// form takes twice the memory of the whole, and sums it all on one rank.
class Reducer {
 public:
  /// It has memory for this many values of each other rank. All must give the same.
  Reducer(Backend& backend, const RankGroup& group, Index capacity);

  Index bytes() const { return float_bytes(DType::F32, capacity_ * (group_.size - 1)); }
  void allocate() { inbox_ = backend_.allocate(bytes()); }

  /// Adds the sum of this rank's range of `values` to `sums` or, if that is absent, leaves it in
  /// the range. The rest of `values` is spoilt. It finishes earlier work if its memory is full.
  void start(const Matrix& values, std::span<const Range> ranges, const Matrix& sums);
  void finish();

  /// The same on even ranges, in place, after which `spread` gives every rank the whole sum.
  void start(const Matrix& values);
  Ticket spread(const Matrix& values);

 private:
  struct Round {
    Ticket ticket = 0;
    Matrix own;
    /// A row for each other rank.
    Matrix others;
    Matrix sums;
  };

  std::span<const Range> even_ranges(Index count, Index unit);

  Backend& backend_;
  RankGroup group_;
  Index capacity_;
  Index used_ = 0;
  Buffer inbox_;
  std::vector<Round> rounds_;
  std::vector<Range> even_;
  std::vector<Range> sent_;
  std::vector<Range> received_;
};

}  // namespace graft
