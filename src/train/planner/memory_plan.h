#pragma once

#include <optional>

#include "graft/train_options.h"
#include "model/decoder.h"

namespace graft {

/// Below this, smaller micro-batches cost more time than activation checkpointing does.
inline constexpr Index kSmallestEfficientTokens = 128;

/// What a run asks of one rank's memory.
struct MemoryNeeds {
  Index limit = 0;
  /// Weights and optimizer state.
  Index fixed_bytes = 0;
  /// Of this rank's stage.
  int blocks = 0;
  int micro_batches_in_flight = 1;
  Index longest_sequence = 0;
  Index longest_eval_sequence = 0;
  /// No step has more of these.
  Index step_tokens = 0;
  Index step_sequences = 1;
  Index shortest_sequence = 1;
  std::optional<Index> micro_batch_tokens;
  /// Without `micro_batch_tokens`, the size of micro-batch to try first.
  Index preferred_tokens = 0;
  Checkpointing checkpointing = Checkpointing::Auto;
  /// Under Auto, checkpoint at least this many blocks.
  int min_checkpointed_blocks = 0;
  bool full_tuning = false;
  /// The longest prefix that rows share, which each micro-batch computes anew.
  Index shared_tokens = 0;
  bool on_gpu = false;
  /// What offloading keeps on the host, or 0.
  Index offloaded_bytes = 0;
};

struct MemoryPlan {
  Index micro_batch_tokens = 0;
  int checkpointed_blocks = 0;
  PassMemory pass;
  Index total_bytes = 0;
};

/// An expert sees only its fraction of a micro-batch, so micro-batches must be this many times as
/// large to run as well.
Index micro_batch_size_factor(const ModelSpec& spec);

/// The smallest micro-batches and the most activation checkpointing among them.
MemoryPlan strictest(std::span<const MemoryPlan> plans);

/// Rehearses micro-batches, to find how much memory they take.
class MemoryPlanner {
 public:
  /// `settings` is an empty batch, as the run will fill it. `weights` are as in PassSettings.
  MemoryPlanner(const ModelSpec& spec, Decoder& decoder, Batch settings, const Weights* weights)
      : spec_(spec), decoder_(decoder), settings_(std::move(settings)), weights_(weights) {}

  /// The fastest plan that fits: smaller micro-batches first, then activation checkpointing as few
  /// blocks as will do. Shared prefixes may make activation checkpointing the cheaper way. If none
  /// fits, the smallest.
  MemoryPlan best(const MemoryNeeds& needs) const;
  /// The same, but throws InputError, saying what would fit, if none does.
  MemoryPlan fitting(const MemoryNeeds& needs) const;

  MemoryPlan measure(const MemoryNeeds& needs, Index micro_batch_tokens, int checkpointed) const;

 private:
  bool fits(const MemoryNeeds& needs) const { return best(needs).total_bytes <= needs.limit; }
  std::string remedy(MemoryNeeds needs) const;

  const ModelSpec& spec_;
  Decoder& decoder_;
  Batch settings_;
  const Weights* weights_;
};

}  // namespace graft
