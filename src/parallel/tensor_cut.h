#pragma once

#include <optional>
#include <span>

#include "parallel/model_shard.h"
#include "parallel/trained_tensors.h"

namespace graft {

/// The part of a whole tensor that one rank works with. Like the whole it is taken as a matrix
/// whose rows run along the last axis, and its values are counted row by row.
struct TensorCut {
  /// The whole is a stack of matrices, one for each expert, of `matrix_rows` each.
  Index matrix_rows = 1;
  Range matrices{0, 1};
  /// Of each of those.
  AxisRuns rows;
  AxisRuns cols;

  Index row_count() const { return matrices.count * total_count(rows); }
  Index col_count() const { return total_count(cols); }
  Index size() const { return row_count() * col_count(); }

  Index whole_row(Index row) const;
  /// The inverse. Nothing for a row that it lacks.
  std::optional<Index> own_row(Index whole) const;

  /// Its values from `first` on, out of the whole.
  void read(const LazyTensor& whole, Index first, std::span<float> values) const;
};

/// A row layer's bias is added once, so only the first rank of `group` has it, and the others' cut
/// is empty.
TensorCut cut_tensor(const ModuleSpec& module, const ModuleCut& cut, TensorPart part,
                     const Shape& shape, const RankGroup& group);

/// Its values in runs, each with the number of ranks of the tensor `group` that hold it.
AxisRuns runs_by_holders(const TensorCut& cut, const Shape& shape, const RankGroup& group,
                         bool on_first_alone);

}  // namespace graft
