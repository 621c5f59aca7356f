#include "graft/trainer.h"

#include <chrono>
#include <cmath>
#include <ctime>

#include "api/internals.h"
#include "api/runtime.h"
#include "api/text_front_end.h"
#include "base/units.h"
#include "families/gguf/family.h"
#include "model/adapter_order.h"
#include "train/options.h"
#include "train/run_folder.h"
#include "train/run_record.h"
#include "train/training_loop.h"

namespace graft {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes kSaveInterval{30};
constexpr const char* kMomentsFile = "optimizer.safetensors";

const TrainOptions& checked(const TrainOptions& options) {
  check_options(options);
  return options;
}

}  // namespace

class Trainer::State {
 public:
  State(Model model, const TrainOptions& options, Reporter& reporter)
      : model_(std::move(model)),
        options_(checked(options)),
        reporter_(reporter),
        folder_(options_, model_.path()),
        steps_done_(folder_.resumed_step()),
        saved_step_(steps_done_) {
    std::optional<RunRecord> earlier;
    if (steps_done_ > 0) earlier = RunRecord::read(folder_.record_path(), options_);
    RuntimeOptions runtime = options_.runtime;
    if (earlier && runtime.precision == Precision::Auto) runtime.precision = earlier->precision;
    backend_ = make_backend(runtime, Purpose::Training);
    const std::int64_t unix_time = earlier ? earlier->unix_time : std::time(nullptr);
    open_starting_weights();
    check_options_fit(options_, base(), adapter_ ? &*adapter_ : nullptr, reporter_);
    read_data(unix_time);
    if (!running_) running_ = prepare_model(base(), options_.runtime, reporter_);
    // A save is in transformers' form, so full tuning has that form from the start.
    if (!adapter_) running_ = running_->in_model_form();
    loop_.emplace(options_, *running_, adapter_ ? &*adapter_ : nullptr, *data_,
                  eval_data_ ? &*eval_data_ : nullptr, *backend_);

    std::optional<MemoryPlan> earlier_plan;
    if (earlier) earlier_plan = {earlier->micro_tokens, earlier->recomputed_blocks};
    const MemoryPlan plan = loop_->plan(earlier_plan);
    const RunRecord record = make_record(plan, unix_time);
    if (earlier) record.check_continues(*earlier, folder_.path(), reporter_);
    if (steps_done_ > total_steps()) {
      fail_input("{} is saved at step {}, beyond the {} steps asked for; raise --steps or --epochs",
                 folder_.path().string(), steps_done_, total_steps());
    }
    Parameters& parameters = loop_->parameters();
    folder_.check_space(parameters.save_bytes(), storage_bytes(result_type(), parameters.count()),
                        reporter_);
    loop_->start(plan);
    if (earlier) read_save([&](const Path& save) { parameters.read_moments(save / kMomentsFile); });

    folder_.begin();
    record.write(folder_.record_path(), options_);
    // The process may have died between the save and the result.
    if (earlier) write_weights(folder_.path(), result_type());
    if (steps_done_ < total_steps()) announce(plan);
  }

  std::int64_t steps_done() const { return steps_done_; }
  std::int64_t total_steps() const { return loop_->total_steps(); }

  std::optional<StepMetrics> step(FunctionRef<bool(double)> go_on) {
    if (steps_done_ >= total_steps()) fail_input("the run has finished; there is no step to take");
    const Clock::time_point start = Clock::now();
    const std::optional<StepMetrics> taken = loop_->step(steps_done_ + 1, go_on);
    if (!taken) return std::nullopt;
    StepMetrics metrics = *taken;
    if (!std::isfinite(metrics.loss)) fail_diverged("the loss is", metrics.step);
    if (!std::isfinite(metrics.grad_norm)) fail_diverged("the gradient is", metrics.step);
    ++steps_done_;
    const auto due = [this](std::int64_t every) {
      return steps_done_ % every == 0 || steps_done_ == total_steps();
    };
    if (loop_->validation_rows() > 0 &&
        due(options_.eval_every.value_or(loop_->steps_per_epoch()))) {
      metrics.eval_loss = loop_->validation_loss(reporter_);
    }
    metrics.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    folder_.log(metrics);
    if (!std::isfinite(metrics.eval_loss.value_or(0))) {
      fail_diverged("the validation loss is", metrics.step);
    }
    const bool overdue = !options_.save_every && Clock::now() - saved_time_ >= kSaveInterval;
    if (overdue || due(options_.save_every.value_or(total_steps()))) save();
    return metrics;
  }

  void save() {
    if (!loop_->parameters().values_are_finite()) fail_diverged("the weights are", steps_done_);
    if (saved_step_ != steps_done_) {
      folder_.save(steps_done_, [this](const Path& save) {
        write_weights(save, DType::F32);
        loop_->parameters().write_moments(save / kMomentsFile);
      });
      saved_step_ = steps_done_;
    }
    write_weights(folder_.path(), result_type());
    saved_time_ = Clock::now();
  }

 private:
  const Checkpoint& base() const { return Internals::of(model_).checkpoint; }
  DType result_type() const { return adapter_ ? DType::F32 : base().float_type(); }

  void read_save(FunctionRef<void(const Path&)> read) const {
    const Path save = folder_.save_path(steps_done_);
    try {
      read(save);
    } catch (const InputError& error) {
      fail_input("{}. If the save is damaged, remove {} to resume from the one before",
                 error.what(), save.string());
    }
  }

  // A save is an ordinary adapter or model in f32, so resuming opens it as one.
  void open_starting_weights() {
    const auto open = [this](const Path& folder) {
      if (options_.method == Method::Full) {
        running_ = Checkpoint::open(folder, reporter_);
      } else {
        adapter_ = read_adapter(folder, base(), reporter_);
      }
    };
    if (steps_done_ > 0) {
      read_save(open);
    } else if (!options_.init_adapter.empty()) {
      open(options_.init_adapter);
    } else if (options_.method != Method::Full) {
      adapter_ = make_adapter(base(), new_adapter_settings(options_));
    }
    if (!adapter_) return;
    adapter_ = adapter_in_stored_order(*adapter_, base());
    adapter_->dropout = options_.dropout;
  }

  void read_data(std::int64_t unix_time) {
    TextFrontEnd text(model_.path(), base().spec(), options_.chat, options_.init_adapter, reporter_,
                      unix_time);
    const int threads = thread_count(options_.runtime);
    data_.emplace(text.load(options_.data, threads));
    if (!options_.eval_data.empty()) {
      DataOptions eval = options_.data;
      eval.path = options_.eval_data;
      eval_data_.emplace(text.load(eval, threads));
    }
    if (data_->uses_template()) {
      templates_ = text.chat().templates();
      stop_tokens_.assign(text.chat().stop_tokens().begin(), text.chat().stop_tokens().end());
    } else if (can_save_text_assets(model_.path(), reporter_)) {
      if (!options_.init_adapter.empty()) templates_ = load_templates(options_.init_adapter);
      if (!templates_ || templates_->empty()) templates_ = load_templates(model_.path());
    }
  }

  RunRecord make_record(const MemoryPlan& plan, std::int64_t unix_time) const {
    return {.model = Internals::of(model_).name,
            .model_fingerprint = base().fingerprint(),
            .data_fingerprint = data_->fingerprint(),
            .unix_time = unix_time,
            .steps = total_steps(),
            .precision = backend_->compute_type() == DType::BF16 ? Precision::BF16 : Precision::F32,
            .micro_tokens = plan.micro_tokens,
            .recomputed_blocks = plan.recomputed_blocks};
  }

  void announce(const MemoryPlan& plan) {
    reporter_.notice(fmt::format(
        "Training {} parameters on {} rows for {} step{}, in {} on {}", loop_->parameters().count(),
        loop_->training_rows(), total_steps(), total_steps() == 1 ? "" : "s",
        backend_->compute_type() == DType::BF16 ? "bf16" : "f32", backend_->description()));
    reporter_.notice(
        fmt::format("Memory: at most {}, with passes of {} tokens and {} of {} blocks "
                    "recomputed",
                    format_bytes_rounded_up(plan.total_bytes), plan.micro_tokens,
                    plan.recomputed_blocks, base().spec().blocks.size()));
    if (steps_done_ > 0) reporter_.notice(fmt::format("Resuming after step {}", steps_done_));
    if (adapter_ && base().gguf() != nullptr && may_come_from_wrapper(*base().gguf())) {
      reporter_.warning(fmt::format(
          "the adapter has the text model's names, and PEFT will pass over those on a whole vision "
          "model; for that, use `graft export ORIGINAL --adapter {} --format peft -o NEW`",
          folder_.path().string()));
    }
    if (adapter_ && !base().wrapper().empty()) {
      reporter_.notice(
          "The adapter has the vision model's names, so in PEFT load its base with "
          "AutoModelForImageTextToText");
    }
    constexpr std::int64_t kFewSteps = 10;
    constexpr std::string_view kMoreSteps = "raise --epochs, or lower --batch-size";
    if (peak_learning_rate(options_) == 0) {
      reporter_.warning("--lr is 0, so nothing will be learnt");
    } else if (total_steps() == 1 && loop_->warmup_steps() > 0) {
      reporter_.warning(
          fmt::format("nothing will be learnt: the run has one step, and a warm-up's first has a "
                      "learning rate of 0; {}",
                      kMoreSteps));
    } else if (total_steps() < kFewSteps && !options_.steps && !options_.epochs) {
      reporter_.warning(fmt::format("{} steps will teach little; {}", total_steps(), kMoreSteps));
    } else if (loop_->warmup_steps() >= total_steps()) {
      reporter_.warning("--warmup covers the whole run, so --lr is never reached");
    }
  }

  void write_weights(const Path& folder, DType type) {
    if (templates_) save_text_assets(model_.path(), *templates_, folder);
    Parameters& parameters = loop_->parameters();
    if (adapter_) {
      write_adapter(adapter_in_model_order(parameters.as_adapter(), base()), base(),
                    Internals::of(model_).name, folder);
    } else {
      write_checkpoint(base(), parameters.as_model(), type, stop_tokens_, folder);
    }
  }

  [[noreturn]] void fail_diverged(std::string_view what, std::int64_t step) const {
    fail("{} not finite at step {}; {}. A lower --lr usually helps", what, step,
         saved_step_ > 0 ? fmt::format("the last good save, of step {}, stays in {}", saved_step_,
                                       folder_.path().string())
                         : "nothing was saved");
  }

  Model model_;
  TrainOptions options_;
  Reporter& reporter_;
  RunFolder folder_;
  std::int64_t steps_done_;
  std::int64_t saved_step_;
  Clock::time_point saved_time_ = Clock::now();
  std::unique_ptr<Backend> backend_;
  std::optional<AdapterData> adapter_;
  /// The base as it runs, or the save that full tuning goes on from.
  std::optional<Checkpoint> running_;
  std::optional<Dataset> data_;
  std::optional<Dataset> eval_data_;
  /// Absent if the model has no tokenizer.
  std::optional<TemplateSet> templates_;
  std::vector<TokenId> stop_tokens_;
  std::optional<TrainingLoop> loop_;
};

Trainer::Trainer(const Model& model, const TrainOptions& options, Reporter& reporter)
    : state_(std::make_unique<State>(model, options, reporter)) {}
Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

std::int64_t Trainer::steps_done() const { return state_->steps_done(); }
std::int64_t Trainer::total_steps() const { return state_->total_steps(); }
StepMetrics Trainer::step() {
  return *state_->step([](double /*share*/) { return true; });
}
std::optional<StepMetrics> Trainer::step(const std::function<bool(double)>& go_on) {
  return state_->step(go_on);
}
void Trainer::save() { state_->save(); }

}  // namespace graft
