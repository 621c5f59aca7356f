#pragma once

#include <functional>
#include <memory>
#include <span>

#include "tensor/matrix.h"
#include "tensor/stored_tensor.h"

namespace graft {

/// A vector or row-major matrix whose rows are made when they are read, by any number of threads.
/// A vector is one row. What it was made from must outlive it.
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

  static LazyTensor of(StoredTensor tensor);

  Index cols() const { return shape.empty() ? 1 : shape.back(); }
  Index rows() const { return element_count(shape) / cols(); }

  /// Writes `count` rows in `to_type`. Stored rows of that type keep their bytes.
  void encode(Index first, Index count, DType to_type, std::byte* to) const;
  std::vector<float> to_f32() const;

  /// Its row i is this one's row `source_row(i)`.
  LazyTensor with_rows(std::function<Index(Index)> source_row) const;
  LazyTensor transposed() const;
  /// Applies `change(first row, values)` to what is decoded.
  LazyTensor changed(std::function<void(Index first, std::span<float> values)> change) const;
};

}  // namespace graft
