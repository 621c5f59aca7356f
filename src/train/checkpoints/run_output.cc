#include "train/checkpoints/run_output.h"

#include <fmt/core.h>

#include <condition_variable>
#include <mutex>

#include "base/function_ref.h"

namespace graft {
namespace {

constexpr std::chrono::minutes kSaveInterval{30};

// False if the stop came first.
bool poll_until(FunctionRef<bool()> holds, const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval{10};
  std::mutex mutex;
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex);
  while (!holds()) {
    sleeper.wait_for(lock, stop, kInterval, [] { return false; });
    if (stop.stop_requested()) return false;
  }
  return true;
}

}  // namespace

std::optional<std::int64_t> checkpoints_to_come(const TrainOptions& options, std::int64_t step,
                                                std::int64_t total_steps) {
  if (step == total_steps) return 0;
  if (!options.save_every) return std::nullopt;
  return (total_steps - 1) / *options.save_every - step / *options.save_every + 1;
}

RunOutput::RunOutput(World& world, RunFolder& folder, Checkpointer& checkpointer, RunSummary run,
                     std::int64_t step, Reporter& reporter)
    : world_(world),
      folder_(folder),
      checkpointer_(checkpointer),
      reporter_(reporter),
      total_steps_(run.total_steps),
      saved_step_(step) {
  world_.on_leader(
      [&] { reports_.emplace(folder.metrics_path(), std::move(run), step, reporter); });
}

bool RunOutput::save_is_overdue() const {
  return world_.any(std::chrono::steady_clock::now() - saved_time_ >= kSaveInterval);
}

void RunOutput::log(const StepMetrics& metrics) {
  world_.on_leader([&] {
    folder_.log(metrics);
    reports_->log(metrics);
  });
}

void RunOutput::save(std::int64_t step, bool with_result) {
  // Only the first rank knows of a checkpoint that was made in the background.
  if (!world_.any(saved_step_ == step)) checkpointer_.save(step);
  saved_step_ = step;
  world_.on_leader([&] { present(step, with_result); });
  saved_time_ = std::chrono::steady_clock::now();
}

void RunOutput::restore_result() {
  world_.on_leader([this] {
    // It is of a later step, if a damaged checkpoint was removed.
    reports_->remove_card();
    present(saved_step_, true);
  });
}

void RunOutput::present(std::int64_t step, bool with_result) {
  if (with_result && result_step_ != step) {
    checkpointer_.write_result(step, reporter_);
    result_step_ = step;
  }
  reports_->write_for_checkpoint(result_step_ == step);
  if (step == total_steps_ && folder_.replaces()) {
    folder_.replace_earlier_run();
    reports_->move_to(folder_.metrics_path());
  }
}

std::jthread RunOutput::save_in_background(std::int64_t step, const std::function<bool()>& wanted,
                                           const std::optional<StepMetrics>& unlogged) {
  if (!wanted || step == saved_step_ || !checkpointer_.can_save_in_background()) return {};
  return std::jthread([this, step, &wanted, unlogged](const std::stop_token& step_end) {
    if (poll_until([&] { return wanted(); }, step_end)) save_unaided(step, unlogged, step_end);
  });
}

void RunOutput::save_unaided(std::int64_t step, const std::optional<StepMetrics>& unlogged,
                             const std::stop_token& step_end) try {
  if (unlogged && world_.leads()) folder_.log(*unlogged);
  if (!checkpointer_.write_part_if_finite(step) || !world_.leads()) return;
  if (!poll_until([&] { return checkpointer_.has_all_parts(step); }, step_end)) return;
  checkpointer_.commit(step);
  saved_step_ = step;
  reporter_.notice(fmt::format("Saved at step {}.", step));
  // A step becomes the result only once it is validated.
  if (!unlogged) present(step, true);
} catch (const std::exception&) {
  // The checkpoint that follows the step tries again, and all ranks hear of its failure.
  return;
}

}  // namespace graft
