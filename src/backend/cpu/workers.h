#pragma once

#include <algorithm>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/quantized.h"
#include "base/thread_pool.h"
#include "tensor/buffer.h"

namespace graft::cpu {

/// Of the columns that a task computes.
inline constexpr Index kMaxBlockCols = 512;

/// Scratch memory that grows to its largest use, and so allocates nothing once warm. Pages cost
/// nothing until they are touched, so it leaves room for sizes that follow the data, as experts'
/// do.
class Workspace {
 public:
  Workspace() { reserve(8 << 20); }

  /// What was in it is lost if it has to grow.
  std::byte* reserve(Index bytes) {
    if (bytes > capacity_) {
      buffer_.reset();
      capacity_ = 0;
      buffer_ = allocate_host(bytes + bytes / 2);
      capacity_ = bytes + bytes / 2;
    }
    return buffer_.get();
  }

  std::byte* data() const { return buffer_.get(); }

 private:
  Buffer buffer_;
  Index capacity_ = 0;
};

/// The threads, kernels and scratch memory that one operation at a time may use.
class Workers {
 public:
  Workers(Isa isa, DType compute, int threads)
      : kernels(isa, compute), quantized(quantized_kernels(isa)), pool(threads) {}

  /// Gives each worker `bytes` of its own, at `own(worker)`.
  void reserve_own(Index bytes) {
    own_bytes_ = round_up(bytes, 4096);
    own_.reserve(own_bytes_ * pool.size());
  }
  std::byte* own(int worker) const { return own_.data() + worker * own_bytes_; }

  /// Calls `body(row)` for each of `rows`, in tasks large enough to be worth handing out.
  template <class Body>
  void for_rows(Index rows, Index values_per_row, const Body& body) {
    constexpr Index kValuesPerTask = 16384;
    const Index step = ceil_div(kValuesPerTask, std::max<Index>(values_per_row, 1));
    pool.run(ceil_div(rows, step), [&](Index task, int /*worker*/) {
      for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
    });
  }

  /// Calls `body(first, count)` for consecutive ranges of at most `step`.
  template <class Body>
  void for_ranges(Index total, Index step, const Body& body) {
    pool.run(ceil_div(total, step), [&](Index task, int /*worker*/) {
      body(task * step, std::min(step, total - task * step));
    });
  }

  /// Cuts `cols` columns into blocks of whole panels, each of which a worker packs into its
  /// second-level cache. `all_cols`, of all GEMMs that run together, make `blocks` if they can.
  Index block_cols(Index cols, Index column_bytes, Index all_cols, Index blocks) const {
    constexpr Index kMinCols = 64;
    const Index panel = kernels.gemm.widest_panel;
    const Index wanted =
        std::min(block_bytes_ / column_bytes, ceil_div(all_cols, blocks) + panel - 1);
    const Index max_cols = std::clamp(wanted / panel * panel, kMinCols, kMaxBlockCols);
    return round_up(ceil_div(cols, ceil_div(cols, max_cols)), panel);
  }

  const Kernels kernels;
  const QuantizedKernels quantized;
  ThreadPool pool;
  Workspace shared;

 private:
  Index block_bytes_ = second_cache_bytes() / 2;
  Workspace own_;
  Index own_bytes_ = 0;
};

}  // namespace graft::cpu
