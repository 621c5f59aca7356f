#pragma once

#include <functional>

#include "data/batch_source.h"
#include "graft/engine.h"
#include "graft/train_options.h"
#include "report/run_summary.h"

// The answers that a run's report shows, from before and after it.
namespace graft {

/// What the samples are taken from.
struct SampleSource {
  const Dataset& data;
  std::span<const std::int64_t> rows;
  bool are_held_out = false;
  /// Null if the rows needed none.
  const Tokenizer* tokenizer = nullptr;
  bool model_fits_one_rank = true;
};

struct SampleQuestions {
  std::vector<Prompt> prompts;
  /// So far without `before` and `after`.
  SampleAnswers answers;
  std::int64_t longest_answer = 0;
};

/// Rows that lie evenly apart. Each asks for its last trained span, and a plain text for its second
/// half.
SampleQuestions choose_samples(const SampleSource& source, std::int64_t wanted, Reporter& reporter);

/// Asks the model as it was, and then the result in the run's folder. If that fails, or `go_on`
/// says no, there is only a note.
SampleAnswers answer_samples(SampleQuestions questions, const Model& model,
                             const TrainOptions& options, const std::function<bool()>& go_on,
                             Reporter& reporter);

}  // namespace graft
