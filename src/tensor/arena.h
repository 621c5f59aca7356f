#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "platform/arithmetic.h"
#include "platform/error.h"
#include "tensor/buffer.h"
#include "tensor/matrix.h"

namespace graft {

/// Hands out uninitialised matrices from one buffer, like a stack.
class Arena {
 public:
  /// Gives memory for a matrix that does not fit.
  using Overflow = std::function<Buffer(Index bytes)>;

  /// An arena that only counts: its matrices have addresses that must never be followed.
  Arena() = default;

  Arena(Buffer buffer, Index capacity, Overflow overflow = {})
      : buffer_(std::move(buffer)),
        base_(reinterpret_cast<std::uintptr_t>(buffer_.get())),
        capacity_(capacity),
        overflow_(std::move(overflow)) {}

  Matrix take(DType type, Index rows, Index cols) {
    const Index start = used_;
    used_ += round_up(storage_bytes(type, rows * cols), kAlignment);
    ensure(used_ <= capacity_ || overflow_, "a batch to fit the memory planned for it");
    peak_ = std::max(peak_, used_);
    if (used_ > capacity_) {
      extra_.emplace_back(start, overflow_(used_ - start));
      return Matrix::dense(extra_.back().second.get(), type, rows, cols);
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a counting arena has no object to point into.
    return Matrix::dense(reinterpret_cast<void*>(base_ + start), type, rows, cols);
  }

  Index mark() const { return used_; }
  /// Gives back all that was taken since `mark`.
  void rewind(Index mark) {
    used_ = mark;
    while (!extra_.empty() && extra_.back().first >= mark) extra_.pop_back();
  }
  Index peak() const { return peak_; }

 private:
  static constexpr Index kAlignment = 256;

  Buffer buffer_;
  std::uintptr_t base_ = kAlignment;
  Index capacity_ = std::numeric_limits<Index>::max();
  Index used_ = 0;
  Index peak_ = 0;
  Overflow overflow_;
  /// Each with the mark at which it was taken.
  std::vector<std::pair<Index, Buffer>> extra_;
};

/// Gives back what was taken from an arena during its lifetime.
class ArenaScope {
 public:
  explicit ArenaScope(Arena& arena) : arena_(arena), mark_(arena.mark()) {}
  ArenaScope(const ArenaScope&) = delete;
  ArenaScope& operator=(const ArenaScope&) = delete;
  ~ArenaScope() { arena_.rewind(mark_); }

 private:
  Arena& arena_;
  Index mark_;
};

}  // namespace graft
