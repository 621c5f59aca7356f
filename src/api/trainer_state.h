#pragma once

#include "api/internals.h"
#include "api/samples.h"
#include "backend/gpu.h"
#include "backend/profile.h"
#include "graft/trainer.h"
#include "train/checkpoints/run_output.h"
#include "train/checkpoints/run_record.h"
#include "train/publishing.h"
#include "train/training_loop.h"

namespace graft {

/// One rank's part of a run. trainer_start.cc makes it, and trainer.cc takes its steps.
class Trainer::State {
 public:
  State(Model model, TrainOptions options, Reporter& reporter, Job job);

  World& world() const { return world_; }
  const Path& folder() const { return folder_->path(); }
  TrainingLoop& loop() { return *loop_; }
  std::int64_t steps_done() const { return steps_done_; }
  std::int64_t total_steps() const { return loop_->total_steps(); }

  std::optional<StepMetrics> step(FunctionRef<bool(double)> go_on);
  bool publish();
  void save(bool with_result);
  static void close(std::unique_ptr<State> state, const std::function<bool()>& go_on);
  std::vector<OperationTime> profile() const;
  std::vector<LocalParameter> local_parameters();

  std::function<bool()> publish_gives_up;
  std::function<bool()> wants_save_at_once;

 private:
  const ModelWeights& stored_base() const { return Internals::of(model_).model_weights; }
  /// With the adapter's vocabulary, once that is read.
  const ModelWeights& base() const { return resized_ ? *resized_ : stored_base(); }

  void continue_named_adapter();
  void claim_folder();
  void open_inputs();
  void open_device();
  void agree_on_inputs();
  RunRecord make_plan();
  void start(RunRecord record);
  void read_checkpoint(FunctionRef<void(const Path&)> read) const;
  void open_starting_weights();
  void read_data();
  Precision precision() const;
  std::string arithmetic() const;
  Facts facts() const;
  void announce(const MemoryPlan& plan);

  std::optional<StepMetrics> find_gradient(FunctionRef<bool(double)> go_on);
  double validate(const StepMetrics& step);
  void check_model_unchanged();
  void fail_diverged(std::string_view what, std::int64_t step);
  SampleQuestions sample_questions() const;

  Job job_;
  World& world_;
  Model model_;
  TrainOptions options_;
  Reporter& reporter_;
  RankLayout layout_;
  std::optional<RunFolder> folder_;
  std::optional<RunRecord> earlier_;
  std::int64_t steps_done_ = 0;
  std::int64_t unix_time_ = 0;
  int threads_ = 1;
  RuntimeOptions runtime_;
  std::optional<Gpu> gpu_;
  Profile profile_;
  double step_seconds_ = 0;
  std::unique_ptr<Backend> backend_;
  /// Null unless the shards are offloaded.
  std::unique_ptr<Backend> home_;
  std::optional<AdapterData> adapter_;
  std::optional<ModelWeights> resized_;
  /// The base as it runs, or the save that full tuning goes on from.
  std::optional<ModelWeights> running_;
  std::optional<Dataset> data_;
  std::optional<Dataset> eval_data_;
  SavedUsage usage_;
  /// Absent if the rows needed none.
  std::optional<Tokenizer> tokenizer_;
  std::optional<TrainedTensors> tensors_;
  std::optional<Mesh> mesh_;
  std::optional<TrainingLoop> loop_;
  MemoryPlan plan_;
  std::optional<Checkpointer> saves_;
  std::optional<Publishing> publishing_;
  std::optional<RunOutput> output_;
};

}  // namespace graft
