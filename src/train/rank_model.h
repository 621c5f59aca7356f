#pragma once

#include <optional>

#include "parallel/pipeline.h"
#include "train/optim/parameter_group.h"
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
  /// Bounds on how many sequences a pass has.
  Index step_sequences = 1;
  Index shortest_sequence = 1;
};

/// All that one rank holds in order to train. It takes no memory until `start`, and so also serves
/// to plan a run. The arguments must outlive it.
class RankModel {
 public:
  RankModel(const TrainOptions& options, const TrainedTensors& tensors, const Mesh& mesh,
            Memories memories);

  /// A resumed run prefers its `earlier` plan.
  MemoryNeeds needs(const Workload& workload, Index limit,
                    const std::optional<MemoryPlan>& earlier) const;
  MemoryPlanner planner() {
    return {weights.model_shard().spec, pipeline.decoder(), empty_batch()};
  }

  /// With the run's settings.
  Batch empty_batch() const;

  /// Whether rows may share prefixes: the user allows it, and it changes nothing but rounding.
  bool shares_prefixes(Index longest_sequence) const;

  /// Takes the memory and reads this rank's weights. It involves no other rank.
  void start(const MemoryPlan& plan, const TensorSource& values, int threads, Reporter& reporter);

  RankWeights weights;
  ParameterGroup parameters;
  Pipeline pipeline;

 private:
  Index preferred_tokens(const Workload& workload) const;

  const TrainOptions& options_;
  const TrainedTensors& tensors_;
  RankLayout layout_;
  bool assembles_result_;
  Memories memories_;
};

}  // namespace graft
