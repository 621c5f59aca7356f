#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graft/train_options.h"
#include "platform/file.h"
#include "report/series.h"

namespace graft {

/// Names and values, for a table.
using Facts = std::vector<std::pair<std::string, std::string>>;

/// What is known of a run before its first step. It holds no path but the last part of each, since
/// a run's folder may be published.
struct RunSummary {
  std::string name;
  std::string model;
  bool model_is_on_hub = false;
  bool is_adapter = true;
  std::string data;
  std::int64_t total_steps = 0;
  std::int64_t unix_time = 0;
  bool wants_samples = false;
  Facts facts;
  /// By flag, without its dashes.
  Facts settings;
};

/// One row, as the model answered it before and after the run.
struct SampleAnswer {
  std::string prompt;
  std::string expected;
  std::string before;
  std::string after;
};

struct SampleAnswers {
  std::vector<SampleAnswer> rows;
  /// Where they are from, or why there are none. Empty if none were asked for.
  std::string note;
};

/// The first `steps` lines of a metrics.jsonl, without any that are damaged.
std::vector<StepMetrics> read_history(const Path& metrics, std::int64_t steps);

/// All that the page and the card show of the steps so far. Its size does not grow with them, and
/// so neither does the cost of a checkpoint.
struct RunHistory {
  void add(const StepMetrics& step);

  std::optional<double> first_loss;
  StepMetrics last;
  std::optional<double> last_eval_loss;
  std::int64_t tokens = 0;
  double seconds = 0;
  Series loss;
  Series eval_loss;
  Series grad_norm;
  Series learning_rate;
  Series aux_loss;
  /// Apart, since a step's time includes any validation.
  Series speed;
  Series speed_with_validation;
};

/// The figures that sum it up.
Facts results_of(const RunSummary& run, const RunHistory& history);

/// A file that holds this line is ours to replace.
inline constexpr std::string_view kWrittenByGraft =
    "<!-- Written by Graft, and replaced at each save unless this line is removed. -->";

}  // namespace graft
