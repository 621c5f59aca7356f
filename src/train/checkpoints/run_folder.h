#pragma once

#include <optional>

#include "graft/reporter.h"
#include "graft/train_options.h"
#include "platform/open_file.h"
#include "train/run_settings.h"

namespace graft {

/// A step as metrics.jsonl has it.
std::string metrics_line(const StepMetrics& metrics);

/// Throws InputError, which says what to run, if `folder` is a checkpoint or a run whose model
/// exists only as the shards of several ranks.
void refuse_model_in_shards(const Path& folder);

/// A run's output folder, locked against other runs:
///
///     run.json  metrics.jsonl  (the result)  saves/step-N/
///
/// Whenever the process dies, each file and each checkpoint there is whole. A run that overwrites
/// another works in a subfolder of the same form, and the earlier one stays until it has finished.
class RunFolder {
 public:
  /// Changes nothing that a reader sees. Throws InputError if the folder holds what the options do
  /// not allow to be replaced, or is one of the run's inputs.
  RunFolder(const TrainOptions& options, const RunSettings& settings, const Path& model);
  /// For the ranks after the first, which only need its paths.
  RunFolder(Path output, bool replaces);
  RunFolder(RunFolder&&) = default;
  RunFolder& operator=(RunFolder&&) = delete;
  /// A run that was to replace another, and has saved nothing, leaves nothing.
  ~RunFolder();

  bool replaces() const { return path_ != output_; }
  /// Where the run writes.
  const Path& path() const { return path_; }
  Path record_path() const;
  Path metrics_path() const;
  Path checkpoint_path(std::int64_t step) const;
  Path draft_path(std::int64_t step) const;

  /// The step of the checkpoint to go on from, or 0.
  std::int64_t resumed_step() const { return resumed_step_; }

  /// Throws Error unless the disk has room for that many more checkpoints. Where their number is
  /// not known, it must have room for one, and gets a warning if it has none for later ones.
  void check_space(std::int64_t save_bytes, std::int64_t result_bytes,
                   std::optional<std::int64_t> saves, Reporter& reporter) const;

  /// Creates the folder, and clears away what does not belong to the run as of `resumed_step`.
  void begin();

  /// Logging a step again replaces its line.
  void log(const StepMetrics& metrics);

  /// A checkpoint is written into its draft, and counts once it is committed. The two newest stay.
  /// Any rank may begin it.
  void begin_checkpoint(std::int64_t step);
  void commit_checkpoint(std::int64_t step);
  void discard_draft(std::int64_t step) const;

  /// In one step, this run's files take the place of the earlier run's, and `path` is the output.
  void replace_earlier_run();

 private:
  void lock();
  void choose_run_to_resume(const RunSettings& settings);
  void remove_unfinished() const;
  void open_metrics(std::int64_t kept_steps);

  Path output_;
  Path path_;
  bool has_begun_ = false;
  FileDescriptor lock_;
  std::optional<OpenFile> metrics_;
  std::int64_t resumed_step_ = 0;
  std::int64_t logged_step_ = 0;
};

}  // namespace graft
