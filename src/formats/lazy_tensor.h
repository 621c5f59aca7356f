#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tensor/matrix.h"
#include "tensor/stored_tensor.h"

namespace graft {

/// A row-major tensor whose rows are made when they are read, by any number of threads. Rows run
/// over all axes but the last, so a vector is one row. What it was made from must outlive it.
struct LazyTensor {
  /// The type that its values come from.
  DType type = DType::F32;
  Shape shape;
  /// Fills `values`, a whole number of rows, with the rows from `first` on.
  std::function<void(Index first, std::span<float> values)> decode;
  /// Set only if each row exists as it is, self-contained, in `type`.
  std::function<std::span<const std::byte>(Index row)> stored_row;
  /// Set if it was made by transposing this.
  std::shared_ptr<const LazyTensor> transpose;
  /// Set if it was made `of` this.
  std::shared_ptr<const StoredTensor> stored;

  static LazyTensor of(StoredTensor tensor);
  /// The rows of all `parts`, one part after the other, in `shape`.
  static LazyTensor joined(std::vector<LazyTensor> parts, Shape shape);

  Index cols() const { return shape.empty() ? 1 : shape.back(); }
  Index rows() const { return element_count(shape) / cols(); }

  /// Writes `count` rows in `to_type`. Stored rows of that type keep their bytes.
  void encode(Index first, Index count, DType to_type, std::byte* to) const;
  std::vector<float> to_f32() const;

  /// Its row i is this one's row `source_row(i)`.
  LazyTensor with_rows(std::function<Index(Index)> source_row) const;
  /// The same in another shape, which may have fewer rows.
  LazyTensor with_rows(Shape new_shape, std::function<Index(Index)> source_row) const;
  /// Rows `first` to `first + count` as a matrix.
  LazyTensor row_range(Index first, Index count) const;
  /// Its column i is this one's column `source_column(i)`. Quantised rows do not keep their bytes.
  LazyTensor with_columns(const std::function<Index(Index)>& source_column) const;
  /// Swaps the last two axes. While it is read, up to two of its matrices are held in f32.
  LazyTensor transposed() const;
  /// Applies `change(first row, values)` to what is decoded.
  LazyTensor changed(std::function<void(Index first, std::span<float> values)> change) const;
};

}  // namespace graft
