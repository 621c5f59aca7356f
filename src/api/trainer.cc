#include "graft/trainer.h"

#include <chrono>
#include <cmath>

#include "api/samples.h"
#include "api/trainer_state.h"
#include "platform/machine.h"
#include "train/options.h"
#include "train/profiling.h"

namespace graft {
namespace {

using Clock = std::chrono::steady_clock;

}  // namespace

std::optional<StepMetrics> Trainer::State::step(FunctionRef<bool(double)> go_on) {
  const Clock::time_point start = Clock::now();
  const std::optional<StepMetrics> taken = find_gradient(go_on);
  if (!taken) return std::nullopt;
  StepMetrics metrics = *taken;
  check_model_unchanged();
  if (!std::isfinite(metrics.loss)) {
    parameters_->clear_gradient();
    fail_diverged("the loss is", metrics.step);
  }
  loop_->update(*parameters_, metrics);

  if (!std::isfinite(metrics.grad_norm)) fail_diverged("the gradient is", metrics.step);
  ++steps_done_;
  const auto due = [this](std::int64_t every) {
    return steps_done_ % every == 0 || steps_done_ == total_steps();
  };
  if (publishing_) {
    if (due(options_.publish.every.value_or(kDefaultPublishInterval))) {
      const Clock::time_point before = Clock::now();
      publishing_->publish(steps_done_);
      metrics.publish_seconds = std::chrono::duration<double>(Clock::now() - before).count();
    }
    publishing_->report();
  }
  metrics.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  if (loop_->validation_rows() > 0 && due(options_.eval_every.value_or(loop_->steps_per_epoch()))) {
    metrics.eval_loss = validate(metrics);
    metrics.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  }
  timing_.step_seconds += metrics.seconds;
  output_->log(metrics);
  if (!std::isfinite(metrics.eval_loss.value_or(0))) {
    fail_diverged("the validation loss is", metrics.step);
  }
  const bool overdue = !options_.save_every && output_->save_is_overdue();
  if (overdue || due(options_.save_every.value_or(total_steps()))) {
    // One rank puts a whole model together, which would hold up a large run at every checkpoint.
    save(inputs_->adapter || world().group().alone() || steps_done_ == total_steps());
  }
  if (steps_done_ == total_steps()) publish();
  return metrics;
}

std::optional<StepMetrics> Trainer::State::find_gradient(FunctionRef<bool(double)> go_on) {
  std::jthread saver = output_->save_in_background(steps_done_, wants_save_at_once);
  const std::optional<StepMetrics> metrics =
      loop_->find_gradient(steps_done_ + 1, *parameters_, go_on);
  const bool could_save = saver.joinable();
  saver = {};
  // A stop in the last micro-batch gives the step up too, where finishing it would mean a second
  // checkpoint.
  const bool is_saving = could_save && wants_save_at_once();
  if (!metrics || !world().any(is_saving && !go_on(1))) return metrics;
  parameters_->clear_gradient();
  return std::nullopt;
}

double Trainer::State::validate(const StepMetrics& step) {
  std::jthread saver = output_->save_in_background(steps_done_, wants_save_at_once, step);
  const double loss = loop_->validation_loss(reporter_);
  saver = {};
  check_model_unchanged();
  return loss;
}

// Before each update, so that the trained values never hold anything of other weights.
void Trainer::State::check_model_unchanged() {
  world().together([this] { stored_base().check_unchanged(); });
}

// All ranks know the same figures.
void Trainer::State::fail_diverged(std::string_view what, std::int64_t step) {
  const std::int64_t saved = output_->saved_step();
  world().on_leader([&] {
    fail("{} not finite at step {}; {}{}. A lower @lr usually helps", what, step,
         saved > 0 ? fmt::format("the last good checkpoint, of step {}, stays in {}", saved,
                                 claim_->folder->path().string())
                   : "nothing was saved",
         claim_->folder->replaces() ? ", and the earlier result is as it was" : "");
  });
}

bool Trainer::State::publish() {
  if (!publishing_) return true;
  publishing_->publish(steps_done_);
  return publishing_->confirm(publish_gives_up);
}

void Trainer::State::save(bool with_result) {
  if (world().any(!parameters_->values_are_finite())) {
    fail_diverged("the weights are", steps_done_);
  }
  output_->save(steps_done_, with_result);
}

void Trainer::State::close(std::unique_ptr<State> state, const std::function<bool()>& go_on) {
  if (!state->world().leads() || state->steps_done_ < state->total_steps()) return;
  if (state->options_.report_samples.value_or(0) == 0) return;
  const Model model = state->model_;
  TrainOptions options = state->options_;

  Reporter& reporter = state->reporter_;
  const Index room = options.memory_limit.value_or(available_memory() / 2);
  const bool has_whole_model = state->runtime_->has_whole_model();
  SampleQuestions questions = choose_samples(
      {state->loop_->sample_rows(), state->loop_->validation_rows() > 0, state->inputs_->chat,
       has_whole_model || state->inputs_->base.weight_bytes() <= room},
      *options.report_samples, reporter);
  RunReports reports = std::move(*state->output_->reports());
  if (has_whole_model) {
    // It makes room for the KV cache.
    state->parameters_->drop_state();
    return reports.write_samples(
        answer_in_place(std::move(questions), *state->runtime_, model, options, go_on, reporter));
  }
  options.runtime.device =
      state->runtime_->backend().caps().has_own_memory ? Device::Cuda : Device::Cpu;
  // MPI stays up, and the folder locked.
  const Job job = state->job_;
  const RunFolder folder = std::move(*state->claim_->folder);
  state.reset();
  reports.write_samples(answer_from_files(std::move(questions), model, options, go_on, reporter));
}

std::vector<OperationTime> Trainer::State::profile() const {
  if (!options_.profile) return {};
  return list_times(timing_.operations, timing_.step_seconds, runtime_->backend().compute_type(),
                    timing_.cpu_threads);
}

std::vector<LocalParameter> Trainer::State::local_parameters() const {
  const bool by_tensor = options_.parallel.memory.use_orig_params;
  std::vector<LocalParameter> list;
  for (const TensorPiece& piece : parameters_->pieces()) {
    const TrainedTensor& whole = *piece.tensor->whole;
    const int block = inputs_->base.modules()[whole.module].block;
    const std::string buffer = block == kNoBlock ? "outer" : fmt::format("block.{}", block);
    const std::string& name = by_tensor ? whole.name : buffer;
    const Index width = by_tensor && whole.shape.size() > 1 ? piece.tensor->cut.col_count() : 1;
    if (list.empty() || list.back().name != name) {
      list.push_back({name, {0}});
      if (by_tensor && whole.shape.size() > 1) list.back().shape.push_back(width);
    }
    list.back().shape[0] += piece.values.count / width;
  }
  return list;
}

Trainer::Trainer(const Model& model, const TrainOptions& options, Reporter& reporter)
    : Trainer(model, options, reporter, Job()) {}
Trainer::Trainer(const Model& model, const TrainOptions& options, Reporter& reporter,
                 const Job& job)
    : state_(std::make_unique<State>(model, options, reporter, job)) {}
Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

std::int64_t Trainer::steps_done() const { return state_->steps_done(); }
std::int64_t Trainer::total_steps() const { return state_->total_steps(); }

const Path& Trainer::folder() const { return state_->folder(); }

StepMetrics Trainer::step() {
  return *step([](double /*fraction*/) { return true; });
}

std::optional<StepMetrics> Trainer::step(const std::function<bool(double)>& go_on) {
  if (finished()) fail_input("the run has finished; there is no step to take");
  std::optional<StepMetrics> metrics;
  state_->world().guard([&] { metrics = state_->step(go_on); });
  return metrics;
}

void Trainer::save() {
  state_->world().guard([this] { state_->save(true); });
}

void Trainer::save_at_once_when(std::function<bool()> wanted) {
  state_->wants_save_at_once = std::move(wanted);
}

bool Trainer::publish() {
  bool confirmed = false;
  state_->world().guard([&] { confirmed = state_->publish(); });
  return confirmed;
}

void Trainer::end_publish_waits_when(std::function<bool()> gives_up) {
  state_->publish_gives_up = std::move(gives_up);
}

std::span<const ShardStepResult> Trainer::shard_results() const {
  return state_->loop().shard_results();
}

std::vector<OperationTime> Trainer::profile() const { return state_->profile(); }

void Trainer::close(const std::function<bool()>& go_on) && {
  State::close(std::move(state_), [&] { return !go_on || go_on(); });
}

std::vector<LocalParameter> Trainer::local_parameters() const { return state_->local_parameters(); }

}  // namespace graft
