#pragma once

#include "comm/world.h"
#include "train/optim/schedule.h"
#include "train/planner/workload.h"
#include "train/shard_results.h"

namespace graft {

/// Supervised fine-tuning, written on the verbs: a run's steps and its validation. It writes no
/// files.
class TrainingLoop {
 public:
  /// `eval_data` is null unless a file of it was given. All must outlive the loop. Making it
  /// involves no other rank.
  TrainingLoop(const TrainOptions& options, ModelRuntime& runtime, const Dataset& data,
               const Dataset* eval_data, World& world);

  std::int64_t total_steps() const { return rate_.total_steps; }
  std::int64_t warmup_steps() const { return rate_.warmup_steps; }
  std::int64_t steps_per_epoch() const { return source_->steps_per_epoch(); }
  std::int64_t training_rows() const { return std::ssize(source_->rows()); }
  std::int64_t validation_rows() const { return std::ssize(eval_rows_); }

  /// The rows that are held out or, without any, those that are trained on.
  Groups sample_rows() const {
    return Groups::of(eval_data_, eval_rows_.empty() ? source_->rows() : eval_rows_);
  }

  /// Settles on micro-batches that every rank has room for, and gives this rank's memory with
  /// those. Keeps a resumed run's `earlier` plan if that fits. Throws InputError on all ranks if
  /// none does.
  const MemoryPlan& plan(const std::optional<MemoryPlan>& earlier);
  /// After `plan`: whether rows that begin alike share that prefix.
  bool shares_prefixes() const { return step_plan_.shares_prefixes; }

  /// Accumulates the gradient of the step with this number, from 1. There are no metrics if
  /// `go_on`, which gets the fraction done between micro-batches, says no on any rank.
  std::optional<StepMetrics> find_gradient(std::int64_t number, ParameterGroup& parameters,
                                           FunctionRef<bool(double)> go_on);
  /// Ends that step, and fills in its `grad_norm`. If that is not finite, the weights stay as they
  /// were.
  void update(ParameterGroup& parameters, StepMetrics& metrics);

  /// The latest step's, for each rank of this one's tensor group.
  std::span<const ShardStepResult> shard_results() const { return shards_.latest(); }

  double validation_loss(Reporter& reporter);

 private:
  const TrainOptions& options_;
  ModelRuntime& runtime_;
  const Dataset& data_;
  const Dataset& eval_data_;
  World& world_;
  RowList eval_rows_;
  std::unique_ptr<BatchSource> source_;
  CrossEntropy objective_;
  LearningRate rate_;
  MemoryPlan memory_plan_;
  StepPlan step_plan_;
  ShardResults shards_{runtime_};
};

}  // namespace graft
