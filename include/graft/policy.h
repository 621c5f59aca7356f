#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/engine.h"
#include "graft/objective.h"
#include "graft/train_options.h"

namespace graft {

/// As in TrainOptions.
struct LoraOptions {
  std::optional<std::int64_t> rank;
  std::optional<double> alpha;
  bool rslora = false;
  std::vector<std::string> targets;
  std::uint64_t seed = 0;
};

/// Rows as tokens. Copies share them, and any policy with the same tokenizer takes them.
class Rows {
 private:
  friend class Policy;
  struct State;
  std::shared_ptr<const State> state_;
};

struct Rollout {
  std::vector<std::int32_t> prompt_ids;
  /// With its log-probabilities.
  Completion completion;
};

/// A LoRA adapter that trains on an engine's model, and is an engine itself: it generates and
/// evaluates with its weights as they are at that moment. An engine and its policies share one copy
/// of the model, which lives as long as any of them, and one thread uses them at a time.
///
///     Policy policy = Policy::create(engine, {.rank = 16});
///     policy.forward_backward(policy.read_rows({.path = "train.jsonl"}));
///     policy.optim_step({.learning_rate = 1e-4});
class Policy : public Engine {
 public:
  /// Both throw InputError if `engine` has an adapter itself.
  static Policy create(Engine& engine, const LoraOptions& options = {});
  static Policy load(Engine& engine, const std::filesystem::path& adapter);

  Policy(Policy&& other) noexcept;
  Policy& operator=(Policy&& other) noexcept;
  ~Policy();

  /// A row that has no trained token keeps its place, with no values. Throws InputError if all are
  /// so.
  Rows read_rows(const DataOptions& data);
  /// Their completions' tokens are the trained ones.
  Rows rows_of(std::span<const Rollout> rollouts);

  RowValues logprobs(const Rows& rows);

  /// Adds the loss's gradient to the adapter's. If the objective throws, nothing is added. After
  /// any other exception the gradient is zero.
  LossResult forward_backward(const Rows& rows, const Objective& objective = CrossEntropy());

  struct Task {
    Policy& policy;
    const Rows& rows;
    const Objective& objective;
  };
  /// The same for different policies of one engine, whose rows share their micro-batches.
  static std::vector<LossResult> forward_backward(std::span<const Task> tasks);

  /// Updates the adapter, zeroes its gradient, and gives that gradient's norm from before clipping.
  /// If the norm is not finite it throws Error, and the adapter stays as it was.
  double optim_step(const OptimizerOptions& options = {});

  /// `n` answers to each prompt in turn, which share its prefill by whole pages of the KV cache.
  /// With a `seed` of 0, each call draws anew. Throws InputError if a prompt cannot be answered.
  std::vector<Rollout> sample(std::span<const Prompt> prompts, std::int64_t n,
                              const SamplingOptions& sampling = {.temperature = 1},
                              const GenerateCallbacks& callbacks = {});

  /// Writes a PEFT folder, or replaces an adapter that Graft has written. Throws InputError for a
  /// run's folder or checkpoints, and for any other folder that is not empty.
  void save(const std::filesystem::path& folder);

 private:
  struct Training;
  Policy(Engine& engine, std::unique_ptr<Training> training);

  std::unique_ptr<Training> training_;
};

}  // namespace graft
