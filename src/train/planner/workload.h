#pragma once

#include "data/micro_batches.h"
#include "runtime/model_runtime.h"
#include "train/planner/memory_plan.h"

namespace graft {

/// What a run's rows ask of one rank, in tokens.
struct Workload {
  Index longest_sequence = 0;
  Index longest_eval_sequence = 0;
  /// No step gives it more.
  Index step_tokens = 0;
  /// The longest prefix that rows are seen to share, and the most that such a step computes.
  Index shared_tokens = 0;
  Index distinct_tokens = 0;
  /// Bounds on how many sequences a micro-batch has.
  Index step_sequences = 1;
  Index shortest_sequence = 1;

  /// For steps that each give a rank at most `step_rows` of `rows`.
  static Workload of(const Dataset& data, std::span<const std::int64_t> rows, Index step_rows);
  void note_sharing(const MicroBatcher& step);
};

/// An empty batch with the run's settings.
Batch empty_batch(const TrainOptions& options, std::span<const Lora> adapter);

/// Whether rows may share prefixes: the user allows it, and it changes nothing but rounding.
bool may_share_prefixes(const TrainOptions& options, const ModelSpec& spec, Index longest_sequence);

MemoryPlanner planner_for(ModelRuntime& runtime, const TrainOptions& options,
                          const ActiveAdapter& adapter);

/// For training the runtime's base. A resumed run prefers its `earlier` plan.
MemoryNeeds memory_needs(ModelRuntime& runtime, const TrainOptions& options,
                         const Workload& workload, Index limit,
                         const std::optional<MemoryPlan>& earlier);

}  // namespace graft
