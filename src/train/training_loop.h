#pragma once

#include "data/batching.h"
#include "graft/train_options.h"
#include "model/decoder.h"
#include "train/memory_plan.h"
#include "train/parameters.h"
#include "train/schedule.h"

namespace graft {

/// The arithmetic of a run: its steps and its validation. It writes no files.
class TrainingLoop {
 public:
  /// `adapter` is null for full tuning, and `eval_data` unless a file of it was given. All must
  /// outlive the loop, which takes no memory for the model before `start`.
  TrainingLoop(const TrainOptions& options, const Checkpoint& model, const AdapterData* adapter,
               const Dataset& data, const Dataset* eval_data, Backend& backend);

  std::int64_t total_steps() const { return rate_.total_steps; }
  std::int64_t warmup_steps() const { return rate_.warmup_steps; }
  std::int64_t steps_per_epoch() const { return order_.steps_per_epoch(); }
  std::int64_t training_rows() const { return std::ssize(order_.rows()); }
  std::int64_t validation_rows() const { return std::ssize(eval_rows_); }
  Parameters& parameters() { return parameters_; }

  /// Keeps a resumed run's `earlier` plan if that fits. Throws InputError if none does.
  MemoryPlan plan(const std::optional<MemoryPlan>& earlier);
  void start(const MemoryPlan& plan);

  /// Takes the step with this number, from 1. If its loss or its gradient is not finite, the
  /// metrics say so and the weights stay as they were. They also do, and there are no metrics, if
  /// `go_on`, which gets the share done between passes, says no.
  std::optional<StepMetrics> step(std::int64_t number, FunctionRef<bool(double)> go_on);

  double validation_loss(Reporter& reporter);

 private:
  static RowList split_rows(const TrainOptions& options, const Dataset& data,
                            const Dataset* eval_data, RowList& eval_rows);

  const TrainOptions& options_;
  const Checkpoint& model_;
  DType compute_;
  const Dataset& data_;
  const Dataset& eval_data_;
  RowList eval_rows_;
  RowOrder order_;
  LearningRate rate_;
  Weights weights_;
  Parameters parameters_;
  Decoder decoder_;
  MemoryPlan plan_;
  Index pass_tokens_ = 0;
  Batch batch_;
};

}  // namespace graft
