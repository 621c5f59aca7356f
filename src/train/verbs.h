#pragma once

#include "data/micro_batches.h"
#include "graft/objective.h"
#include "runtime/model_runtime.h"
#include "train/optim/parameter_group.h"

// What every training method is made of, `graft train` included. All ranks call these alike, each
// runs its part of the rows, and all get the same results.

namespace graft {

struct Task {
  Groups groups;
  ActiveAdapter adapter;
  /// Not needed for scoring.
  const Objective* objective = nullptr;
};

/// An objective has thrown `cause`, or given a gradient that is of no use. No gradient has changed.
struct ObjectiveFailed {
  std::exception_ptr cause;
};

/// How tasks are cut and run.
struct StepPlan {
  Index micro_batch_tokens = 0;
  bool shares_prefixes = false;
  /// An empty batch with the settings for all, and the seed of its dropout.
  Batch batch;
  std::uint64_t key = 0;
  PassSettings pass;
};

/// One of this rank's micro-batches, after its forward pass.
struct MicroBatchDone {
  double fraction = 0;
  const Batch& batch;
  /// Empty on all but a pipeline's last stage.
  std::span<const float> logprobs;
  const Decoder& decoder;
};

/// This rank's sequences. An adapter has at most one task, and one that replaces modules is alone.
MicroBatcher batch_tasks(const ModelRuntime& runtime, std::span<const Task> tasks,
                         const StepPlan& plan);

/// The mean negative log-probability of any number of groups, which are scored some at a time.
/// `on_group` gets each one's log-probabilities, in order.
double score_rows(ModelRuntime& runtime, const ActiveAdapter& adapter, const Groups& groups,
                  const StepPlan& plan, std::string_view task_name, Reporter& reporter,
                  FunctionRef<void(std::span<const float>)> on_group);

/// Accumulates each task's gradient over the micro-batches. If `go_on` says no on any rank there is
/// no result, and the gradients are of no use.
std::optional<std::vector<LossResult>> forward_backward(
    ModelRuntime& runtime, std::span<const Task> tasks, const StepPlan& plan,
    FunctionRef<bool(const MicroBatchDone&)> go_on);

/// From before clipping: of the whole gradient, and of each tensor shard's part.
struct GradientNorms {
  float whole = 0;
  std::vector<float> of_shards;
};

/// Leaves the gradient zero. If its norm is not finite, the values stay as they were.
GradientNorms optim_step(const ModelRuntime& runtime, ParameterGroup& parameters,
                         const OptimizerOptions& options);

}  // namespace graft
