#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <thread>

#include "report/run_reports.h"
#include "train/checkpoints/checkpointer.h"

namespace graft {

/// How many checkpoints a run will make after `step`. Nothing where it saves by the clock.
std::optional<std::int64_t> checkpoints_to_come(const TrainOptions& options, std::int64_t step,
                                                std::int64_t total_steps);

/// Puts a run's log, checkpoints, result and reports into its folder, in an order that leaves the
/// folder truthful whenever the process dies. All ranks call it alike. The arguments must outlive
/// it.
class RunOutput {
 public:
  /// After the folder has begun. The run has taken `step` steps.
  RunOutput(World& world, RunFolder& folder, Checkpointer& checkpointer, RunSummary run,
            std::int64_t step, Reporter& reporter);

  std::int64_t saved_step() const { return saved_step_; }
  /// Whether the last checkpoint is long ago.
  bool save_is_overdue() const;

  void log(const StepMetrics& metrics);

  /// The last step's result takes the place of a run that is being overwritten.
  void save(std::int64_t step, bool with_result);

  /// For a resumed run, whose process may have died between the checkpoint and the result.
  void restore_result();

  /// A launcher may kill its ranks a second after it has told them to stop, long before a
  /// micro-batch ends. So while the thread lives, and the trained values must not change, it saves
  /// them as those of `step` once `wanted` says so. It involves no other rank, and leaves any
  /// failure to `save`. `unlogged` is that step's figures, if its validation is running.
  std::jthread save_in_background(std::int64_t step, const std::function<bool()>& wanted,
                                  const std::optional<StepMetrics>& unlogged = {});

  /// Only the first rank has them.
  std::optional<RunReports>& reports() { return reports_; }

 private:
  void save_unaided(std::int64_t step, const std::optional<StepMetrics>& unlogged,
                    const std::stop_token& step_end);
  void present(std::int64_t step, bool with_result);

  World& world_;
  RunFolder& folder_;
  Checkpointer& checkpointer_;
  Reporter& reporter_;
  std::int64_t total_steps_;
  std::int64_t saved_step_;
  std::optional<std::int64_t> result_step_;
  std::chrono::steady_clock::time_point saved_time_ = std::chrono::steady_clock::now();
  std::optional<RunReports> reports_;
};

}  // namespace graft
