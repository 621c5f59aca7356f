#pragma once

#include <vector>

#include "base/file.h"
#include "graft/reporter.h"
#include "graft/train_options.h"

namespace graft {

/// A step as metrics.jsonl has it.
std::string metrics_line(const StepMetrics& metrics);

/// A run's output folder, locked against other runs:
///
///     run.json  metrics.jsonl  (the result)  saves/step-N/
///
/// Whenever the process dies, each file there is whole, and so is each save.
class RunFolder {
 public:
  /// Changes nothing. Throws InputError if the folder holds what the options do not allow to be
  /// replaced, or is one of the run's inputs.
  RunFolder(const TrainOptions& options, const Path& model);
  /// For the ranks after the first, which only need its paths.
  explicit RunFolder(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }
  Path record_path() const { return path_ / "run.json"; }
  Path metrics_path() const;
  Path save_path(std::int64_t step) const;
  Path draft_path(std::int64_t step) const;

  /// The step of the save to go on from, or 0.
  std::int64_t resumed_step() const { return resumed_step_; }

  /// Throws Error unless the disk has room for one save. Warns if it has none for later ones.
  void check_space(std::int64_t save_bytes, std::int64_t result_bytes, Reporter& reporter) const;

  /// Creates the folder, and clears away what does not belong to the run as of `resumed_step`.
  void begin();

  void log(const StepMetrics& metrics);

  /// A save is written into its draft, and counts once it is committed. The two newest stay.
  void begin_save(std::int64_t step);
  void commit_save(std::int64_t step);
  void discard_draft(std::int64_t step) const;

 private:
  void lock();
  std::vector<std::int64_t> saved_steps() const;
  std::vector<Path> earlier_output() const;
  void remove_unfinished() const;
  void open_metrics();

  Path path_;
  FileDescriptor lock_;
  FileDescriptor metrics_;
  std::int64_t resumed_step_ = 0;
};

}  // namespace graft
