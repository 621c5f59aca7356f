#pragma once

#include <optional>

#include "graft/reporter.h"
#include "report/event_file.h"
#include "report/run_summary.h"

namespace graft {

/// What a run's folder holds for people: report.html, a model card and TensorBoard's events. All
/// follow from metrics.jsonl, so a failure to write one is only a warning. A page or a card that
/// someone else wrote is left alone.
class RunReports {
 public:
  /// The run has taken `steps`. Without any, it clears away an earlier run's.
  RunReports(Path metrics, RunSummary run, std::int64_t steps, Reporter& reporter);

  /// After the step's line is in metrics.jsonl.
  void log(const StepMetrics& step);

  /// The page, as of the last step that was logged. The card speaks for the result, and so is
  /// written only `with_result`, which must be in the folder by then.
  void write_for_checkpoint(bool with_result);
  void write_samples(const SampleAnswers& samples);
  void remove_card();

  /// The run's files have moved, and metrics.jsonl is now there.
  void move_to(Path metrics);

 private:
  Path beside_metrics(const char* name) const { return folder_of(metrics_) / name; }
  void remove(const char* name) const;
  void replace(const char* name, const std::string& text);
  void warn_once(std::string message);

  Path metrics_;
  RunSummary run_;
  RunHistory history_;
  Reporter& reporter_;
  std::optional<EventFile> events_;
  bool events_failed_ = false;
  std::vector<std::string> warnings_;
};

bool is_report_name(std::string_view name);

/// Whether `path` is a page or a card that someone else wrote.
bool is_foreign_report(const Path& path);

}  // namespace graft
