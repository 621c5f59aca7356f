#include "graft/policy.h"

#include <array>
#include <cmath>
#include <random>
#include <ranges>
#include <set>

#include "adapters/base_record.h"
#include "api/engine_state.h"
#include "api/internals.h"
#include "base/hash.h"
#include "base/paths.h"
#include "base/random.h"
#include "base/staged_folder.h"
#include "base/units.h"
#include "config/training.h"
#include "model/adapter_order.h"
#include "platform/error.h"
#include "train/options.h"
#include "train/planner/workload.h"

namespace graft {

struct Rows::State {
  Dataset data;
  DataOptions options;
};

struct Policy::Training {
  /// `start` is what it was loaded from, if anything.
  Training(std::shared_ptr<LoadedModel> model, const AdapterData& data, std::optional<Adapter> from)
      : loaded(std::move(model)), start(std::move(from)) {
    ModelRuntime& runtime = *loaded->runtime;
    // Values, gradient, and AdamW's state.
    const Index values = TrainedTensors(runtime.model(), &data).value_count();
    const Index bytes = 2 * float_bytes(DType::F32, values) + state_bytes(Optimizer::AdamW, values);
    if (bytes > runtime.budget().spare()) {
      fail_input(
          "the adapter needs {} of memory, and {} is left; lower @rank, or close other adapters",
          format_bytes_rounded_up(bytes), format_bytes(runtime.budget().spare()));
    }
    claim = runtime.budget().claim(bytes);
    weights = runtime.add_adapter(data, true);
    parameters.emplace(*weights, runtime.backend());
  }

  std::shared_ptr<LoadedModel> loaded;
  std::optional<Adapter> start;
  std::shared_ptr<void> claim;
  std::shared_ptr<WeightSet> weights;
  std::optional<ParameterGroup> parameters;
  bool has_gradient = false;
  /// For the record of how it is to be prompted.
  Prompting trained;
};

namespace {

void require_base(const LoadedModel& loaded, const WeightSet& weights) {
  if (weights.tensors().adapter() == nullptr) return;
  fail_input("this model has an adapter already; open its base, {}, and load the adapter onto that",
             Internals::of(loaded.model).name);
}

void add(Prompting& all, const PromptHabits& habits, const DataOptions& options) {
  all.habits.add(habits);
  if (habits.prompts() > 0) all.options = options;
}

std::uint64_t prompt_key(std::span<const TokenId> prompt) {
  return hash_bytes(std::as_bytes(prompt));
}

// Samples come back to be trained on as token ids, which no longer show how they were prompted.
void add_sampled(Prompting& all, const Dataset& data, const LoadedModel& loaded) {
  if (data.habits().prompts() > 0 || loaded.sampled_prompts.empty()) return;
  for (std::int64_t row = 0; row < data.rows(); ++row) {
    for (const auto& [tokens, labels] : data.read(row)) {
      const auto answer = std::ranges::find_if(labels, [](TokenId id) { return id != kNoLabel; });
      const auto found =
          loaded.sampled_prompts.find(prompt_key(std::span(tokens).first(answer - labels.begin())));
      if (found != loaded.sampled_prompts.end()) {
        add(all, found->second->habits, found->second->options);
      }
    }
  }
}

// Within what the budget has left. A loss that is not linear would rather have one micro-batch.
StepPlan plan_step(LoadedModel& loaded, std::span<const Task> tasks) {
  ModelRuntime& runtime = *loaded.runtime;
  Workload workload = {.step_sequences = 0};
  bool is_linear = true;
  for (const Task& task : tasks) {
    const Workload own =
        Workload::of(*task.groups.data, task.groups.rows, std::ssize(task.groups.rows));
    workload.longest_sequence = std::max(workload.longest_sequence, own.longest_sequence);
    workload.step_tokens += own.step_tokens;
    workload.step_sequences += own.step_sequences;
    is_linear = is_linear && task.objective->is_linear();
  }
  StepPlan plan{
      .shares_prefixes = may_share_prefixes({}, runtime.model().spec(), workload.longest_sequence),
      .pass = {.low_precision = LowPrecision::of(loaded.options.runtime.precision)}};
  workload.note_sharing(batch_tasks(runtime, tasks, plan));
  MemoryNeeds needs = memory_needs(runtime, {}, workload, runtime.budget().spare(), {});
  needs.fixed_bytes = 0;
  // Beyond this, the processor's cache misses would cost more than a second forward pass does.
  constexpr Index kMaxGrowth = 4;
  if (!is_linear && workload.step_tokens <= kMaxGrowth * needs.preferred_tokens) {
    needs.preferred_tokens = workload.step_tokens;
  }
  const MemoryPlan memory = planner_for(runtime, {}, tasks.front().adapter).best(needs);
  if (memory.total_bytes > needs.limit) {
    fail_input("a row of {} tokens needs {} of memory to train, and {} is left; lower @max-length",
               workload.longest_sequence, format_bytes_rounded_up(memory.total_bytes),
               format_bytes(needs.limit));
  }
  plan.micro_batch_tokens = memory.micro_batch_tokens;
  plan.pass.checkpointed_blocks = memory.checkpointed_blocks;
  return plan;
}

}  // namespace

Policy::Policy(Engine& engine, std::unique_ptr<Training> training)
    : Engine(std::make_unique<State>(engine.state_->loaded, training->weights,
                                     usage_of(engine.state_->loaded->model, training->start,
                                              engine.state_->loaded->options.chat))),
      training_(std::move(training)) {}

Policy::Policy(Policy&& other) noexcept = default;
Policy::~Policy() = default;

Policy& Policy::operator=(Policy&& other) noexcept = default;

Policy Policy::create(Engine& engine, const LoraOptions& options) {
  LoadedModel& loaded = *engine.state_->loaded;
  require_base(loaded, *engine.state_->weights);
  const TrainOptions as_run{.rank = options.rank,
                            .alpha = options.alpha,
                            .rslora = options.rslora,
                            .targets = options.targets,
                            .seed = options.seed};
  config::check_settings(as_run);
  const ModelWeights& files = Internals::of(loaded.model).model_weights;
  const AdapterData adapter =
      adapter_in_stored_order(make_adapter(files, new_adapter_settings(as_run)), files);
  return {engine, std::make_unique<Training>(engine.state_->loaded, adapter, std::nullopt)};
}

Policy Policy::load(Engine& engine, const std::filesystem::path& adapter) {
  LoadedModel& loaded = *engine.state_->loaded;
  require_base(loaded, *engine.state_->weights);
  const Adapter opened = Adapter::open(absolute(adapter), loaded.model, loaded.reporter);
  AdapterData data = adapter_for(opened, Internals::of(loaded.model).model_weights);
  data.dropout = 0;
  return {engine, std::make_unique<Training>(engine.state_->loaded, data, opened)};
}

Rows Policy::read_rows(const DataOptions& data) {
  Rows rows;
  rows.state_ = std::make_shared<const Rows::State>(Rows::State{state_->load(data, false), data});
  return rows;
}

Rows Policy::rows_of(std::span<const Rollout> rollouts) {
  const Index vocabulary = state_->weights->tensors().model().spec().vocabulary;
  const auto is_known = [&](TokenId id) { return id >= 0 && id < vocabulary; };
  std::vector<LabelledSequence> sequences;
  for (const auto& [prompt, completion] : rollouts) {
    auto& [tokens, labels] =
        sequences.emplace_back(LabelledSequence{prompt, std::vector(prompt.size(), kNoLabel)});
    tokens.insert(tokens.end(), completion.token_ids.begin(), completion.token_ids.end());
    labels.insert(labels.end(), completion.token_ids.begin(), completion.token_ids.end());
    if (prompt.empty() || completion.token_ids.empty() || !std::ranges::all_of(tokens, is_known)) {
      fail_input("rollout {} needs a prompt and a completion, of the model's tokens",
                 sequences.size());
    }
  }
  if (sequences.empty()) fail_input("there are no rollouts");
  Rows rows;
  rows.state_ = std::make_shared<const Rows::State>(Rows::State{Dataset::of(sequences)});
  return rows;
}

RowValues Policy::logprobs(const Rows& rows) {
  const Dataset& data = rows.state_->data;
  const LoadedModel& loaded = *state_->loaded;
  const Index longest = total_size(data, all_rows(data)).longest_sequence;
  RowValues all;
  // As `forward_backward` computes them, so that a ratio of the two starts at 1.
  state_->score(data,
                {.shares_prefixes = may_share_prefixes({}, loaded.runtime->model().spec(), longest),
                 .pass = {.low_precision = LowPrecision::of(loaded.options.runtime.precision)}},
                [&](std::span<const float> row) { all.emplace_back(row.begin(), row.end()); });
  const auto is_nan = [](float value) { return std::isnan(value); };
  if (std::ranges::any_of(all | std::views::join, is_nan)) {
    fail("the log-probabilities are not numbers; the weights may be damaged, or have diverged");
  }
  return all;
}

LossResult Policy::forward_backward(const Rows& rows, const Objective& objective) {
  return std::move(forward_backward(std::array{Task{*this, rows, objective}}).front());
}

std::vector<LossResult> Policy::forward_backward(std::span<const Task> tasks) {
  if (tasks.empty()) return {};
  LoadedModel& loaded = *tasks.front().policy.state_->loaded;
  std::vector<graft::Task> work;
  std::set<const Policy*> seen;
  for (const auto& [policy, rows, objective] : tasks) {
    if (policy.state_->loaded.get() != &loaded || !seen.insert(&policy).second) {
      fail_input("adapters that train together must be different ones, of one model");
    }
    work.push_back(
        {Groups::by_file_row(rows.state_->data), policy.state_->weights->active(), &objective});
    if (work.back().adapter.weights != nullptr && tasks.size() > 1) {
      fail_input("an adapter that replaces whole modules must train by itself");
    }
  }
  const StepPlan plan = plan_step(loaded, work);

  try {
    loaded.runtime->model().check_unchanged();
    auto results =
        graft::forward_backward(*loaded.runtime, work, plan, [&](const MicroBatchDone& done) {
          loaded.reporter.progress("Training", done.fraction, 1, "");
          return true;
        });
    loaded.runtime->model().check_unchanged();
    for (const Task& task : tasks) {
      Training& training = *task.policy.training_;
      training.has_gradient = true;
      add(training.trained, task.rows.state_->data.habits(), task.rows.state_->options);
      add_sampled(training.trained, task.rows.state_->data, loaded);
    }
    return std::move(results).value();
  } catch (const ObjectiveFailed& failure) {
    std::rethrow_exception(failure.cause);
  } catch (...) {
    for (const Task& task : tasks) {
      task.policy.training_->parameters->clear_gradient();
      task.policy.training_->has_gradient = false;
    }
    throw;
  }
}

double Policy::optim_step(const OptimizerOptions& options) {
  config::check_settings({.optimizer = options.optimizer,
                          .learning_rate = options.learning_rate,
                          .beta1 = options.beta1,
                          .beta2 = options.beta2,
                          .epsilon = options.epsilon,
                          .weight_decay = options.weight_decay,
                          .clip = options.clip});
  if (!std::exchange(training_->has_gradient, false)) {
    fail_input("there is no gradient to apply; call forward_backward first");
  }
  const double norm =
      graft::optim_step(*state_->loaded->runtime, *training_->parameters, options).whole;
  if (!std::isfinite(norm))
    fail("the gradient is not finite, and was dropped; a lower @lr usually helps");
  return norm;
}

std::vector<Rollout> Policy::sample(std::span<const Prompt> prompts, std::int64_t n,
                                    const SamplingOptions& sampling,
                                    const GenerateCallbacks& callbacks) {
  constexpr std::int64_t kMaxAnswers = 65536;
  if (n < 1 || n > kMaxAnswers) fail_input("n must be from 1 to {}", kMaxAnswers);
  std::vector<Prompt> repeated;
  const auto conversation = std::make_shared<Prompting>(Prompting{.habits = {.conversations = 1}});
  for (const Prompt& prompt : prompts) {
    if (!prompt.error.empty())
      fail_input("prompt {}: {}", &prompt - prompts.data() + 1, prompt.error);
    repeated.insert(repeated.end(), n, {prompt.token_ids, prompt.raw});
    const auto prompting = prompt.prompting || prompt.raw ? prompt.prompting : conversation;
    if (prompting && prompting->habits.prompts() > 0) {
      state_->loaded->sampled_prompts[prompt_key(prompt.token_ids)] = prompting;
    }
  }
  SamplingOptions scored = sampling;
  scored.logprobs = true;
  if (sampling.seed == 0) scored.seed = derive_key(std::random_device()(), std::random_device()());
  std::vector<Completion> completions = generate(repeated, scored, callbacks);
  std::vector<Rollout> rollouts;
  for (std::size_t i = 0; i < repeated.size(); ++i) {
    rollouts.push_back({std::move(repeated[i].token_ids), std::move(completions[i])});
  }
  return rollouts;
}

void Policy::save(const std::filesystem::path& folder) {
  std::error_code unknown;
  const bool is_own = is_adapter_folder(folder) && is_present(folder / kUsageFile) &&
                      !is_present(folder / "run.json") && !is_present(folder / "config.json");
  for (Path above = weakly_canonical(absolute(folder), unknown); above.has_relative_path();
       above = above.parent_path()) {
    if (above.filename() == "saves" && is_present(above.parent_path() / "run.json")) {
      fail_input("{} is among a run's checkpoints; choose another folder", folder.string());
    }
  }
  if (is_present(folder) && !is_own && !(is_folder(folder) && is_empty(folder, unknown))) {
    fail_input("{} holds something else than a saved adapter; choose another folder",
               folder.string());
  }
  if (!training_->parameters->values_are_finite()) fail("the adapter's weights are not finite");
  const LoadedModel& loaded = *state_->loaded;
  const auto& model = Internals::of(loaded.model);
  const auto& [habits, options] = training_->trained;
  // A copy, since this policy's later rows must not inherit the habits of its earlier ones.
  SavedUsage usage = TextFrontEnd(state_->text).usage_after(habits, options);
  if (training_->start) usage.keep_sampling_of(Internals::of(*training_->start).folder);
  usage.record.base = base_record_of(loaded.model, loaded.options.runtime);

  const TrainedTensors& tensors = state_->weights->tensors();
  const TensorSource values = training_->parameters->whole(kValues);
  StagedFolder staged(folder);
  usage.write(staged.path());
  write_adapter(adapter_in_model_order(tensors.as_adapter(values), model.model_weights),
                tensors.model(), model.name, staged.path());
  model.model_weights.check_unchanged();
  staged.commit();
}

}  // namespace graft
