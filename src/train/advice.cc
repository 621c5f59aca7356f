#include "train/advice.h"

#include <fmt/format.h>

#include "families/wrappers.h"
#include "train/options.h"

namespace graft {

void advise_on_adapter_names(const ModelWeights& base, Reporter& reporter) {
  if (!base.wrapper().empty() ||
      (base.gguf() != nullptr && likely_wrapper(*base.gguf(), base.architecture()) != nullptr)) {
    reporter.notice(
        "The adapter has the vision model's names, so in PEFT load its base with "
        "AutoModelForImageTextToText");
  }
}

void advise_on_length(const TrainOptions& options, std::int64_t steps, std::int64_t warmup_steps,
                      Reporter& reporter) {
  constexpr std::int64_t kFewSteps = 10;
  constexpr std::string_view kMoreSteps = "raise --epochs, or lower --batch-size";
  if (peak_learning_rate(options) == 0) {
    reporter.warning("--lr is 0, so nothing will be learnt");
  } else if (steps == 1 && warmup_steps > 0) {
    reporter.warning(
        fmt::format("nothing will be learnt: the run has one step, and a warm-up's first has a "
                    "learning rate of 0; {}",
                    kMoreSteps));
  } else if (steps < kFewSteps && !options.steps && !options.epochs) {
    reporter.warning(fmt::format("{} steps will teach little; {}", steps, kMoreSteps));
  } else if (warmup_steps >= steps) {
    reporter.warning("--warmup covers the whole run, so --lr is never reached");
  }
}

}  // namespace graft
