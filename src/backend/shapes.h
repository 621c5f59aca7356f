#pragma once

// What the checks of all operations are made of.

#include "tensor/matrix.h"

namespace graft::shapes {

/// Present and row-major, with rows that do not overlap.
inline bool has_rows(const Matrix& m) {
  return m && m.rows >= 0 && m.cols >= 0 && m.row_major() &&
         (m.rows <= 1 || m.row_stride >= m.cols);
}

inline bool has_either_layout(const Matrix& m) { return has_rows(m) || has_rows(m.transposed()); }

inline bool is(const Matrix& m, DType type) { return has_rows(m) && m.type == type; }

inline bool is(const Matrix& m, DType type, Index rows, Index cols) {
  return is(m, type) && m.rows == rows && m.cols == cols;
}

inline bool is_like(const Matrix& m, const Matrix& model) {
  return is(m, model.type, model.rows, model.cols);
}

inline bool is_vector(const Matrix& m, Index size) { return is(m, DType::F32, 1, size); }

inline bool holds_f32_or(const Matrix& m, DType compute) {
  return m.type == DType::F32 || m.type == compute;
}

inline bool divides(Index part, Index whole) { return part > 0 && whole > 0 && whole % part == 0; }

}  // namespace graft::shapes
