#pragma once

#include <unordered_map>

#include "api/text_front_end.h"
#include "generate/generator.h"
#include "graft/engine.h"
#include "train/verbs.h"

namespace graft {

struct Prompting {
  PromptHabits habits;
  DataOptions options;
};

/// What an engine and its policies have in common.
struct LoadedModel {
  Model model;
  EngineOptions options;
  Reporter& reporter;
  std::unique_ptr<ModelRuntime> runtime;
  Generator generator{*runtime};
  /// How each prompt of `Policy::sample` was made, by the hash of its tokens.
  std::unordered_map<std::uint64_t, std::shared_ptr<const Prompting>> sampled_prompts;
};

/// The model with one adapter or none, and the text that goes with that.
struct Engine::State {
  State(std::shared_ptr<LoadedModel> model, std::shared_ptr<WeightSet> own, Usage usage);

  int threads() const { return thread_count(loaded->options.runtime); }

  /// Throws InputError if a row is too long to be used whole, unless `max_length` is given.
  Dataset load(const DataOptions& data, bool keep_questions);

  /// As `score_rows`, by the file's rows.
  double score(const Dataset& data, StepPlan plan,
               FunctionRef<void(std::span<const float>)> on_row) const;

  GenerationSettings settings_for(const SamplingOptions& sampling, bool raw);

  std::shared_ptr<LoadedModel> loaded;
  std::shared_ptr<WeightSet> weights;
  TextFrontEnd text;
  /// Built for the first grammar.
  std::optional<TokenIndex> token_index;
};

}  // namespace graft
