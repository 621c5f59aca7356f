#pragma once

// Rows of a step that begin alike compute that part once.

#include "data/batching.h"

namespace graft {

/// A step's sequences in sorted order, in which each shares the most with the one before.
class SharedPrefixes {
 public:
  /// Sequences share only if both are longer than `length_divide` or neither is.
  SharedPrefixes(const Dataset& data, std::span<const std::int64_t> rows, Index length_divide);

  /// 0 if none share.
  Index longest() const;
  /// What one pass over the whole step would compute.
  Index distinct_tokens() const;

  /// As for_each_micro_batch, where a shared token counts once in each pass. There is no dropout.
  void for_each_micro_batch(Index max_tokens, Batch& batch, FunctionRef<void()> run) const;

 private:
  struct Entry {
    LabelledSequence sequence;
    /// The tokens that a pass runs of it, and how many of them the one before has too.
    Index length = 0;
    Index shared = 0;
  };

  Index count_micro_batches(Index max_tokens) const;

  std::vector<Entry> entries_;
};

}  // namespace graft
