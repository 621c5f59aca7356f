#pragma once

#include "comm/world.h"
#include "data/shared_prefixes.h"
#include "train/optim/schedule.h"
#include "train/rank_model.h"

namespace graft {

/// The arithmetic of a run: its steps and its validation. It writes no files. Every rank has all
/// the rows, and takes its share of each step's.
class TrainingLoop {
 public:
  /// `eval_data` is null unless a file of it was given. All must outlive the loop. Making it
  /// involves no other rank, and takes no memory for the model.
  TrainingLoop(const TrainOptions& options, const TrainedTensors& tensors, const Dataset& data,
               const Dataset* eval_data, World& world, const Mesh& mesh, Memories memories);

  std::int64_t total_steps() const { return rate_.total_steps; }
  std::int64_t warmup_steps() const { return rate_.warmup_steps; }
  std::int64_t steps_per_epoch() const { return order_.steps_per_epoch(); }
  std::int64_t training_rows() const { return std::ssize(order_.rows()); }
  std::int64_t validation_rows() const { return std::ssize(eval_rows_); }
  /// The rows that are held out or, without any, those that are trained on.
  std::span<const std::int64_t> sample_rows() const {
    return eval_rows_.empty() ? order_.rows() : eval_rows_;
  }
  RankModel& model() { return model_; }

  /// Settles on passes that every rank has room for, and gives this rank's memory with those. Keeps
  /// a resumed run's `earlier` plan if that fits. Throws InputError on all ranks if none does.
  const MemoryPlan& plan(const std::optional<MemoryPlan>& earlier);
  /// After `plan`: whether rows that begin alike share that part.
  bool shares_prefixes() const { return shares_prefixes_; }

  /// Runs the passes of the step with this number, from 1, and changes neither weights nor moments.
  /// There are no metrics if `go_on`, which gets the share done between passes, says no on any
  /// rank.
  std::optional<StepMetrics> find_gradient(std::int64_t number, FunctionRef<bool(double)> go_on);
  /// Ends that step. If its loss or its gradient is not finite, the weights stay as they were.
  void update(const StepMetrics& metrics);

  /// The latest step's, for each rank of this one's tensor group.
  std::span<const ShardStepResult> shard_results() const { return shard_results_; }

  double validation_loss(Reporter& reporter);

 private:
  /// What one rank adds to a step's figures.
  struct Tally {
    double loss_sum = 0;
    std::size_t samples = 0;
    double squared_norm = 0;
    double balance_sum = 0;
    bool abandoned = false;
    TransferTotals transfers;
  };

  static RowList split_rows(const TrainOptions& options, const Dataset& data,
                            const Dataset* eval_data, RowList& eval_rows);
  /// Fills `batches_` with this rank's passes, and gives the most that any rank has.
  std::size_t cut_passes(const Dataset& data, std::span<const std::int64_t> rows, Batch batch,
                         std::uint64_t key, bool trains);
  /// Nothing unless some of the rows share.
  std::optional<SharedPrefixes> share_prefixes(std::span<const std::int64_t> rows) const;
  /// From the first few steps.
  void note_sharing(Workload& workload);
  void count(std::size_t pass, std::span<const float> logprobs, Tally& tally) const;
  Tally run_passes(std::span<const std::int64_t> rows, std::int64_t number,
                   FunctionRef<bool(double)> go_on);
  void gather_shard_results(std::span<const Tally> tallies);

  const TrainOptions& options_;
  const Dataset& data_;
  const Dataset& eval_data_;
  World& world_;
  const Mesh& mesh_;
  Backend& device_;
  RowList eval_rows_;
  RowOrder order_;
  LearningRate rate_;
  RankModel model_;
  MemoryPlan plan_;
  Index micro_batch_tokens_ = 0;
  bool shares_prefixes_ = false;
  /// Only the first `passes_` are in use; the others keep their memory.
  std::vector<Batch> batches_;
  std::size_t passes_ = 0;
  std::vector<float> partial_output_;
  std::vector<ShardStepResult> shard_results_;
};

}  // namespace graft
