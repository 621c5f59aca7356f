#include "report/run_summary.h"

#include <fstream>
#include <optional>

#include "base/json.h"
#include "base/units.h"
#include "platform/error.h"

namespace graft {
namespace {

std::optional<StepMetrics> parse_step(const std::string& text) try {
  const Json line = Json::parse(text);
  const auto if_any = [&](const char* key) {
    const bool given = line.contains(key) && line[key].is_number();
    return given ? std::optional(line[key].get<double>()) : std::nullopt;
  };
  return StepMetrics{.step = line.at("step"),
                     .loss = line.at("loss"),
                     .grad_norm = line.at("grad_norm"),
                     .learning_rate = line.at("lr"),
                     .samples = line.at("samples"),
                     .tokens = line.at("tokens"),
                     .target_tokens = line.at("target_tokens"),
                     .seconds = line.at("seconds"),
                     .eval_loss = if_any("eval_loss"),
                     .aux_loss = if_any("aux_loss")};
} catch (const Json::exception&) {
  return std::nullopt;
}

}  // namespace

std::vector<StepMetrics> read_history(const Path& metrics, std::int64_t steps) {
  std::vector<StepMetrics> history;
  std::ifstream lines(metrics, std::ios::binary);
  for (std::string line; steps-- > 0 && std::getline(lines, line);) {
    if (const std::optional<StepMetrics> step = parse_step(line)) history.push_back(*step);
  }
  return history;
}

void RunHistory::add(const StepMetrics& step) {
  if (!first_loss) first_loss = step.loss;
  last = step;
  tokens += step.tokens;
  seconds += step.seconds;
  loss.add(step.step, step.loss);
  grad_norm.add(step.step, step.grad_norm);
  learning_rate.add(step.step, step.learning_rate);
  if (step.aux_loss) aux_loss.add(step.step, *step.aux_loss);
  if (step.eval_loss) {
    last_eval_loss = step.eval_loss;
    eval_loss.add(step.step, *step.eval_loss);
  }
  (step.eval_loss ? speed_with_validation : speed)
      .add(step.step, static_cast<double>(step.tokens) / step.seconds);
}

Facts results_of(const RunSummary& run, const RunHistory& history) {
  if (!history.first_loss) return {};
  Facts results = {{"Steps", fmt::format("{} of {}", history.last.step, run.total_steps)},
                   {"First loss", fmt::format("{:.4f}", *history.first_loss)},
                   {"Last loss", fmt::format("{:.4f}", history.last.loss)}};
  if (history.last_eval_loss) {
    results.emplace_back("Validation loss", fmt::format("{:.4f}", *history.last_eval_loss));
  }
  results.emplace_back("Tokens", std::to_string(history.tokens));
  results.emplace_back("Time", format_duration(history.seconds));
  results.emplace_back(
      "Tokens/s", fmt::format("{:.0f}", static_cast<double>(history.tokens) / history.seconds));
  return results;
}

}  // namespace graft
