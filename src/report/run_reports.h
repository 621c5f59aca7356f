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
  /// Unless the run resumes, it clears away an earlier run's.
  RunReports(Path metrics, RunSummary run, bool resumes, Reporter& reporter);

  /// After the step's line is in metrics.jsonl.
  void log(const StepMetrics& step);

  /// The page and the card, as of this step.
  void write(std::int64_t step, const SampleAnswers& samples);

 private:
  Path beside_metrics(const char* name) const { return folder_of(metrics_) / name; }
  void replace(const char* name, const std::string& text);
  void warn_once(std::string message);

  Path metrics_;
  RunSummary run_;
  Reporter& reporter_;
  std::optional<EventFile> events_;
  bool events_failed_ = false;
  std::vector<std::string> warnings_;
};

}  // namespace graft
