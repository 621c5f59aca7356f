#pragma once

#include <optional>
#include <vector>

#include "data/batch_source.h"
#include "ops/batch.h"

namespace graft {

/// A rank's sequences of one step, on their way into micro-batches.
class MicroBatcher {
 public:
  /// With `length_divide`, sequences that begin alike compute that prefix once, if both are longer
  /// than that or neither is.
  explicit MicroBatcher(std::optional<Index> length_divide) : length_divide_(length_divide) {}

  /// Adds those of the groups' rows that one of `ranks` takes. The trained tokens of all rows are
  /// numbered in order, from call to call. `key` seeds dropout.
  void add(const Groups& groups, std::span<const Lora> adapter, std::uint64_t key, int ranks,
           int rank);

  Index target_count() const { return targets_; }
  /// The longest shared prefix, and what one micro-batch of all sequences would compute.
  Index longest_prefix() const;
  Index distinct_tokens() const;

  struct Cut {
    std::vector<Batch> batches;
    /// For each, the numbers of its outputs.
    std::vector<std::vector<Index>> targets;
  };

  /// Copies of `empty`, of about equal size and at most `max_tokens`. A longer sequence runs alone.
  Cut cut(Index max_tokens, const Batch& empty) const;

 private:
  struct Entry {
    LabelledSequence sequence;
    std::span<const Lora> adapter;
    std::uint64_t key = 0;
    Range targets;
    /// The tokens that run of it, and how many of them the one before has too.
    Index length = 0;
    Index shared = 0;
  };

  void share_prefixes(std::span<Entry> entries) const;
  Index count_shared_batches(Index max_tokens) const;

  std::optional<Index> length_divide_;
  std::vector<Entry> entries_;
  Index targets_ = 0;
};

}  // namespace graft
