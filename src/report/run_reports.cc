#include "report/run_reports.h"

#include <algorithm>
#include <chrono>
#include <fstream>

#include "platform/error.h"
#include "report/model_card.h"
#include "report/page.h"

namespace graft {
namespace {

constexpr const char* kPageFile = "report.html";
constexpr const char* kCardFile = "README.md";
// TensorBoard reads the files that have "tfevents" in their names.
constexpr const char* kEventsFile = "events.out.tfevents.graft";

bool may_replace(const Path& path) {
  std::error_code missing;
  const std::filesystem::file_status status = std::filesystem::symlink_status(path, missing);
  if (!std::filesystem::is_regular_file(status)) return !std::filesystem::exists(status);
  std::string head(4096, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  return head.find(kWrittenByGraft) != std::string::npos;
}

}  // namespace

bool is_report_name(std::string_view name) {
  return name == kPageFile || name == kCardFile || name == kEventsFile;
}

bool is_foreign_report(const Path& path) {
  return (path.filename() == kPageFile || path.filename() == kCardFile) && !may_replace(path);
}

RunReports::RunReports(Path metrics, RunSummary run, std::int64_t steps, Reporter& reporter)
    : metrics_(std::move(metrics)), run_(std::move(run)), reporter_(reporter) {
  for (const StepMetrics& step : read_history(metrics_, steps)) history_.add(step);
  if (steps > 0) return;
  for (const char* name : {kEventsFile, kPageFile, kCardFile}) remove(name);
}

void RunReports::log(const StepMetrics& step) try {
  history_.add(step);
  if (events_failed_) return;
  // Written anew, since a run that was killed leaves steps that are now taken again.
  if (!events_) {
    events_.emplace(beside_metrics(kEventsFile), read_history(metrics_, step.step - 1),
                    static_cast<double>(run_.unix_time));
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  events_->append(step, now.count());
} catch (const Error& error) {
  events_failed_ = true;
  warn_once(fmt::format("{}; TensorBoard gets no more steps", error.what()));
}

void RunReports::write_for_checkpoint(bool with_result) {
  const SampleAnswers none{.note =
                               run_.wants_samples ? "They are added when the run has ended." : ""};
  replace(kPageFile, report_page(run_, history_, none, with_result));
  if (with_result) replace(kCardFile, model_card(run_, history_));
}

void RunReports::write_samples(const SampleAnswers& samples) {
  replace(kPageFile, report_page(run_, history_, samples, true));
}

void RunReports::remove_card() { remove(kCardFile); }

void RunReports::move_to(Path metrics) {
  metrics_ = std::move(metrics);
  // For the warning, where someone's own page or card has stayed.
  write_for_checkpoint(true);
}

void RunReports::remove(const char* name) const {
  const Path path = beside_metrics(name);
  std::error_code ignored;
  if (!is_foreign_report(path)) std::filesystem::remove(path, ignored);
}

void RunReports::replace(const char* name, const std::string& text) try {
  const Path path = beside_metrics(name);
  if (!may_replace(path)) fail("{} is not Graft's, and is left as it is", path.string());
  AtomicFile file(path, AtomicFile::Draft::Unnamed);
  file.write(text);
  file.commit();
} catch (const Error& error) {
  warn_once(error.what());
}

void RunReports::warn_once(std::string message) {
  if (std::ranges::count(warnings_, message) > 0) return;
  reporter_.warning(warnings_.emplace_back(std::move(message)));
}

}  // namespace graft
