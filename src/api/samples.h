#pragma once

#include <functional>

#include "data/batch_source.h"
#include "graft/engine.h"
#include "graft/train_options.h"
#include "report/run_summary.h"
#include "runtime/model_runtime.h"

// The answers that a run's report shows, from before and after it.
namespace graft {

/// What the samples are taken from.
struct SampleSource {
  Groups groups;
  bool are_held_out = false;
  /// Absent if the rows needed no tokenizer.
  std::optional<ChatFormat> chat;
  bool model_fits_one_rank = true;
};

struct SampleQuestions {
  std::optional<ChatFormat> chat;
  std::vector<Prompt> prompts;
  /// So far without `before` and `after`.
  SampleAnswers answers;
  std::int64_t longest_answer = 0;
};

/// Rows that lie evenly apart. Each asks for its last trained span, and a plain text for its second
/// half.
SampleQuestions choose_samples(const SampleSource& source, std::int64_t wanted, Reporter& reporter);

/// Answers with the run's own weights, which it then sets back to those that the run began with. If
/// that fails, or `go_on` says no, there is only a note.
SampleAnswers answer_in_place(SampleQuestions questions, ModelRuntime& runtime, const Model& model,
                              const TrainOptions& options, const std::function<bool()>& go_on,
                              Reporter& reporter);

/// The same where no rank has had the whole model. It opens the base and the result.
SampleAnswers answer_from_files(SampleQuestions questions, const Model& model,
                                const TrainOptions& options, const std::function<bool()>& go_on,
                                Reporter& reporter);

}  // namespace graft
