#pragma once

#include <optional>

#include "graft/train_options.h"
#include "model/decoder.h"

namespace graft {

/// What a run asks of memory.
struct MemoryNeeds {
  Index limit = 0;
  /// Weights and optimizer state.
  Index fixed_bytes = 0;
  Index longest_sequence = 0;
  Index longest_eval_sequence = 0;
  /// No step has more tokens.
  Index step_tokens = 0;
  std::optional<Index> micro_tokens;
  /// Without `micro_tokens`, the size of pass to try first.
  Index preferred_tokens = 0;
  Checkpointing checkpointing = Checkpointing::Auto;
  /// Under Auto, recompute at least this many blocks.
  int least_recomputed = 0;
  bool full_tuning = false;
};

struct MemoryPlan {
  Index micro_tokens = 0;
  int recomputed_blocks = 0;
  PassMemory pass;
  Index total_bytes = 0;
};

/// An expert sees only its share of a pass, so passes must be this many times as large to run as
/// well.
Index pass_size_factor(const ModelSpec& spec);

/// The fastest plan that fits: smaller passes first, then recomputing as few blocks as will do.
/// Throws InputError, saying what would fit, if none does. `settings` is an empty batch, as the run
/// will fill it.
MemoryPlan plan_memory(const ModelSpec& spec, Decoder& decoder, const Batch& settings,
                       const MemoryNeeds& needs);

}  // namespace graft
