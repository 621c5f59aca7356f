#pragma once

#include "api/internals.h"
#include "api/run_inputs.h"
#include "backend/profile.h"
#include "graft/trainer.h"
#include "train/checkpoints/run_output.h"
#include "train/publishing.h"
#include "train/training_loop.h"

namespace graft {

/// One rank's part of a run. trainer_start.cc makes its parts, and trainer.cc takes its steps.
class Trainer::State {
 public:
  State(Model model, TrainOptions options, Reporter& reporter, Job job);

  World& world() const { return Internals::of(job_); }
  const Path& folder() const { return claim_->folder->path(); }
  const TrainingLoop& loop() const { return *loop_; }
  std::int64_t steps_done() const { return steps_done_; }
  std::int64_t total_steps() const { return loop_->total_steps(); }

  std::optional<StepMetrics> step(FunctionRef<bool(double)> go_on);
  bool publish();
  void save(bool with_result);
  static void close(std::unique_ptr<State> state, const std::function<bool()>& go_on);
  std::vector<OperationTime> profile() const;
  std::vector<LocalParameter> local_parameters() const;

  std::function<bool()> publish_gives_up;
  std::function<bool()> wants_save_at_once;

 private:
  struct Timing {
    Profile operations;
    double step_seconds = 0;
    /// 0 on a GPU.
    int cpu_threads = 0;
  };

  const ModelWeights& stored_base() const { return Internals::of(model_).model_weights; }

  void open_runtime(const RuntimeOptions& runtime, std::optional<Gpu> gpu);
  void start(const RuntimeOptions& runtime);
  void announce(const MemoryPlan& plan, const RunRecord& record, const std::string& arithmetic);

  std::optional<StepMetrics> find_gradient(FunctionRef<bool(double)> go_on);
  double validate(const StepMetrics& step);
  void check_model_unchanged();
  void fail_diverged(std::string_view what, std::int64_t step);

  Job job_;
  Model model_;
  TrainOptions options_;
  Reporter& reporter_;
  std::int64_t steps_done_ = 0;
  Timing timing_;

  std::optional<RunClaim> claim_;
  std::optional<RunInputs> inputs_;
  std::optional<ModelRuntime> runtime_;
  std::optional<TrainingLoop> loop_;
  std::optional<ParameterGroup> parameters_;
  std::optional<Checkpointer> checkpointer_;
  std::optional<Publishing> publishing_;
  std::optional<RunOutput> output_;
};

}  // namespace graft
