#pragma once

#include "parallel/tensor_cut.h"
#include "tensor/scales.h"
#include "weights/held_weight.h"

namespace graft {

/// Some rows and columns of a frozen matrix, packed in its own type so that ranks can pass them
/// around by the row. A type whose scales lie apart gets a second table, with each row's in f32.
/// Columns are taken in whole blocks, of which the matrix in use may be a part.
class FrozenMatrix {
 public:
  FrozenMatrix(HeldMatrix held, AxisRuns rows, const AxisRuns& cols);

  Index rows() const { return cut_.row_count(); }
  int tables() const { return is_self_contained(type_) ? 1 : 2; }
  Index row_bytes(int table) const;
  Index bytes() const { return rows() * (row_bytes(0) + row_bytes(1)); }

  /// Whether `take` can give it without packing.
  bool is_whole_rows() const;
  QuantizedTensor take(ThreadPool& pool) const { return held_.take(cut_.rows[0], pool); }
  Index unpacked_bytes() const;

  /// Writes some rows of a table. It reads no others of the file, or a few.
  void fill(int table, Range rows, std::byte* to, ThreadPool& pool) const;

  /// The matrix, when its tables lie at these addresses. It points into this object.
  Matrix view(std::byte* codes, const std::byte* factors);

 private:
  void choose_packing();
  void pack_row(int table, const StoredTensor& from, Index row, std::byte* to) const;

  HeldMatrix held_;
  /// With the columns that are packed.
  TensorCut cut_;
  /// Of those.
  Range used_cols_;
  DType type_;
  /// The columns that share a scale.
  Index block_ = 1;
  Scales scales_;
};

}  // namespace graft
