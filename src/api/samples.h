#pragma once

#include <functional>

#include "data/batching.h"
#include "graft/engine.h"
#include "graft/train_options.h"
#include "report/run_summary.h"

// The answers that a run's report shows, from before and after it.
namespace graft {

struct SampleQuestions {
  std::vector<Prompt> prompts;
  /// So far without `before` and `after`.
  SampleAnswers answers;
  std::int64_t longest_answer = 0;
};

/// Up to `count` of `rows`, evenly apart. Each asks for its last trained span, and a plain text for
/// its second half.
SampleQuestions choose_samples(const Dataset& data, std::span<const std::int64_t> rows,
                               std::int64_t count, const Tokenizer& tokenizer);

/// Asks the model as it was, and then the result in the run's folder. Gives nothing if `go_on`,
/// which is asked as the answers grow, says no.
std::optional<SampleAnswers> answer_samples(SampleQuestions questions, const Model& model,
                                            const TrainOptions& options,
                                            const std::function<bool()>& go_on);

}  // namespace graft
