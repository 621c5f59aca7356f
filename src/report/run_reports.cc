#include "report/run_reports.h"

#include <algorithm>
#include <chrono>
#include <fstream>

#include "base/error.h"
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

RunReports::RunReports(Path metrics, RunSummary run, bool resumes, Reporter& reporter)
    : metrics_(std::move(metrics)), run_(std::move(run)), reporter_(reporter) {
  if (resumes) return;
  std::error_code ignored;
  std::filesystem::remove(beside_metrics(kEventsFile), ignored);
  for (const char* name : {kPageFile, kCardFile}) {
    if (may_replace(beside_metrics(name))) std::filesystem::remove(beside_metrics(name), ignored);
  }
}

void RunReports::log(const StepMetrics& step) try {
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

void RunReports::write(std::int64_t step, const SampleAnswers& samples) {
  const std::vector<StepMetrics> history = read_history(metrics_, step);
  replace(kPageFile, report_page(run_, history, samples));
  replace(kCardFile, model_card(run_, history));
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
