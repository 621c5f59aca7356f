#pragma once

#include "backend/cuda/kernels/decoding.h"

namespace graft::cuda {

/// `Steps` steps of a GEMM's sum for `Size` of its rows, or of its columns, in shared memory. It
/// keeps the factor's layout. Lines are padded by 16 bytes, which spreads them over the banks.
/// Only one that `Decodes` takes quantised factors, since that costs many registers.
template <class Element, int Size, int Steps, bool Decodes = false>
class Panel {
 public:
  static constexpr int kBytes = panel_bytes(Size, Steps, sizeof(Element));

  /// `factor` is [at most Size, all steps].
  __device__ Panel(const Matrix& factor, std::byte* room, int own_thread = thread())
      : values_(reinterpret_cast<Element*>(room)),
        by_steps_(factor.row_major()),
        thread_(own_thread) {}

  /// Steps past the factor's end are zero, up to a multiple of 16. Other places stay unset.
  __device__ void fetch(const Matrix& factor, Index first_step) const {
    const Matrix part = factor.col_range(first_step, imin(Steps, factor.cols - first_step));
    const auto steps = static_cast<int>(round_up(part.cols, 16));
    if (by_steps_) return fetch_lines<Steps>(part, static_cast<int>(part.rows), steps);
    fetch_lines<Size>(part.transposed(), steps, static_cast<int>(part.rows));
  }

  __device__ Element at(int index, int step) const {
    return values_[by_steps_ ? index * (Steps + kPadding) + step
                             : step * (Size + kPadding) + index];
  }

  /// 16 x 16, as a left factor has them.
  __device__ Fragment fragment(int index, int step) const {
    const int within = thread_ & 7;
    index += thread_ & 8;
    step += (thread_ & 16) / 2;
    if (by_steps_) return load_matrices(values_ + (index + within) * (Steps + kPadding) + step);
    return load_matrices_transposed(values_ + (step + within) * (Size + kPadding) + index);
  }

 private:
  static constexpr int kPadding = 16 / sizeof(Element);
  static constexpr DType kType = sizeof(Element) == 2 ? DType::BF16 : DType::F32;

  template <int Length>
  __device__ void fetch_lines(const Matrix& lines, int count, int length) const {
    // Short lines take fewer threads each, so that all threads load at once.
    const int shift = length <= 2 * kRun ? 1 : std::countr_zero(unsigned{Length / kRun});
    const int down = kBlockThreads >> shift;
    const int col = (thread_ & ((1 << shift) - 1)) * kRun;
    if (col >= length) return;
    int line = thread_ >> shift;
    Element* to = values_ + line * (Length + kPadding) + col;
    if (kType == DType::BF16 && lines.type == kType && col + kRun <= lines.cols &&
        is_aligned(lines.data) && lines.row_stride % kRun == 0) {
      const auto rows = static_cast<int>(lines.rows);
      const std::byte* from = lines.at(line, col);
      for (const Index stride = 2 * down * lines.row_stride; line < count; line += down) {
        start_copy(to, line < rows ? from : lines.data, line < rows);
        from += stride;
        to += down * (Length + kPadding);
      }
      return;
    }
    for (; line < count; line += down, to += down * (Length + kPadding)) {
      const Index left = line < lines.rows ? lines.cols - col : 0;
      store_run(kType, reinterpret_cast<std::byte*>(to), kRun,
                left <= 0 ? Run{}
                : Decodes ? decode_run(lines, line, col, left)
                          : load_run(lines.type, lines.at(line, col), left));
    }
  }

  Element* values_;
  bool by_steps_;
  int thread_;
};

}  // namespace graft::cuda
