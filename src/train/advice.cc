#include "train/advice.h"

#include <fmt/format.h>

#include "families/wrappers.h"
#include "platform/error.h"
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
  const std::string more_steps = format_message("raise @epochs, or lower @batch-size");
  if (peak_learning_rate(options) == 0) {
    reporter.warning(format_message("@lr is 0, so nothing will be learnt"));
  } else if (steps == 1 && warmup_steps > 0) {
    reporter.warning(
        fmt::format("nothing will be learnt: the run has one step, and a warm-up's first has a "
                    "learning rate of 0; {}",
                    more_steps));
  } else if (steps < kFewSteps && !options.steps && !options.epochs) {
    reporter.warning(fmt::format("{} steps will teach little; {}", steps, more_steps));
  } else if (warmup_steps >= steps) {
    reporter.warning(format_message("@warmup covers the whole run, so @lr is never reached"));
  }
}

}  // namespace graft
