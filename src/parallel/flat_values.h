#pragma once

#include "backend/transfers.h"
#include "base/range.h"

// Operations on long runs of values, each a matrix of one row.
namespace graft {

inline Matrix flat(std::byte* data, DType type, Index count) {
  return Matrix::dense(data, type, 1, count);
}

inline Matrix slice(const Matrix& values, Range range) {
  return values.col_range(range.first, range.count);
}

/// Calls `body(as_rows)` for the bulk and for the rest, since a backend divides work by rows.
template <class Body>
void in_rows(Index count, const Body& body) {
  constexpr Index kWidth = 4096;
  const auto part = [&](Index first, Index rows, Index cols) {
    if (rows * cols == 0) return;
    body([=](const Matrix& all) { return Matrix::dense(all.at(0, first), all.type, rows, cols); });
  };
  part(0, count / kWidth, kWidth);
  part(count / kWidth * kWidth, 1, count % kWidth);
}

inline void copy_values(Backend& backend, const Matrix& from, const Matrix& to, bool add = false) {
  in_rows(from.cols, [&](const auto& as_rows) {
    backend.run(Copy{.from = as_rows(from), .to = as_rows(to), .accumulate = add});
  });
}

inline void clear_values(Backend& backend, const Matrix& values) {
  in_rows(values.cols, [&](const auto& as_rows) { backend.run(Fill{as_rows(values), 0}); });
}

/// For dense f32 values.
inline std::span<float> span_of(const Matrix& values) {
  return {values.floats(), static_cast<std::size_t>(values.cols)};
}

/// The two memories of a rank. They are one, unless the shards are offloaded.
struct Memories {
  /// It runs the model.
  Backend& device;
  /// It holds the shards and runs the update, and transfers between ranks pass through it.
  Backend& home;

  bool offloads() const { return &device != &home; }

  /// Memory of the home that the device copies from or to.
  Buffer allocate_staging(Index bytes) const {
    return offloads() ? device.transfers()->allocate_pinned(bytes) : home.allocate(bytes);
  }
};

/// The address of what is only planned. Like a counting arena's, it is never followed.
inline Buffer no_memory() {
  return {Buffer(), reinterpret_cast<std::byte*>(alignof(std::max_align_t))};
}

}  // namespace graft
