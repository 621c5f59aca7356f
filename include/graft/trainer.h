#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/model.h"
#include "graft/train_options.h"

namespace graft {

/// A rank's part of the trained values, as the optimizer has it.
struct LocalParameter {
  /// With `use_orig_params` a tensor's, and otherwise "block.N" or "outer" for a flat buffer.
  std::string name;
  /// With `use_orig_params` the tensor's rows that this rank has, and their length.
  std::vector<std::int64_t> shape;
};

/// A training run, taken one optimizer step at a time:
///
///     Trainer trainer(model, options, reporter);
///     while (!trainer.finished()) trainer.step();
///     std::move(trainer).close();
class Trainer {
 public:
  /// Reads the data, plans memory and claims the output folder. Whatever can be refused is refused
  /// here, before anything in that folder changes. `reporter` must outlive the trainer.
  Trainer(const Model& model, const TrainOptions& options, Reporter& reporter);
  /// One rank of a run over all of `job`'s. They must see the same folder, and only the first
  /// writes the log and the result. What is refused is refused on all.
  Trainer(const Model& model, const TrainOptions& options, Reporter& reporter, const Job& job);
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  ~Trainer();

  std::int64_t steps_done() const;
  std::int64_t total_steps() const;
  /// Where the log, the checkpoints and the result so far are. That is the output folder, but for a
  /// run that overwrites another, which works in a subfolder until its last step.
  const std::filesystem::path& folder() const;
  bool finished() const { return steps_done() >= total_steps(); }

  /// Takes a step, evaluates and saves if either is due, and logs it. The last step always saves.
  /// Throws Error if the loss or the gradient is not finite; earlier checkpoints stay.
  StepMetrics step();

  /// The same, but between the step's micro-batches `go_on` gets the fraction that is done. If it
  /// returns false, the step is given up, and the run is as it was before it.
  std::optional<StepMetrics> step(const std::function<bool(double fraction)>& go_on);

  /// Writes the result so far with its report, and all that is needed to resume from here.
  void save();

  /// From now on, if `wanted` returns true during a step, the steps before it are saved at
  /// once, without waiting for a micro-batch or for other ranks' calls. Another thread asks it, and
  /// reports. This is for a process that is about to be killed, and does nothing for weights on a
  /// GPU.
  void save_at_once_when(std::function<bool()> wanted);

  /// Hands the adapter as it is now to the servers of `TrainOptions::publish`, and waits a while
  /// for them. Whether all serve it. The last step does this by itself.
  bool publish();

  /// From now on such a wait ends early once `gives_up` returns true. The first rank asks it, on
  /// the waiting thread, after the wait's first second.
  void end_publish_waits_when(std::function<bool()> gives_up);

  /// The last step's, for each rank of this one's tensor group. `combine` gives its figures.
  std::span<const ShardStepResult> shard_results() const;

  std::vector<LocalParameter> local_parameters() const;

  /// With `TrainOptions::profile`: where this rank's steps have spent their time so far, longest
  /// first and with the rest last. On a CPU it takes a second or two, to measure the peaks.
  std::vector<OperationTime> profile() const;

  /// Frees the run's memory. If it has finished, the first rank first answers `report_samples` rows
  /// with the model from before and after, for report.html, unless `go_on` says no meanwhile.
  void close(const std::function<bool()>& go_on = {}) &&;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace graft
