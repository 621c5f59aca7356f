#include "graft/trainer.h"

#include <chrono>
#include <cmath>
#include <ctime>

#include "api/internals.h"
#include "api/local_parameters.h"
#include "api/runtime.h"
#include "api/samples.h"
#include "api/text_front_end.h"
#include "backend/cpu/isa.h"
#include "base/hash.h"
#include "base/machine.h"
#include "base/units.h"
#include "lora/base_record.h"
#include "model/adapter_order.h"
#include "parallel/layout_choice.h"
#include "report/run_reports.h"
#include "train/advice.h"
#include "train/agreement.h"
#include "train/describe_run.h"
#include "train/gpu_choice.h"
#include "train/options.h"
#include "train/profiling.h"
#include "train/publishing.h"
#include "train/run_record.h"
#include "train/run_saves.h"
#include "train/training_loop.h"
#include "train/untrained_targets.h"

namespace graft {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes kSaveInterval{30};

}  // namespace

class Trainer::State {
 public:
  State(Model model, TrainOptions options, Reporter& reporter, Job job)
      : job_(std::move(job)),
        world_(Internals::of(job_)),
        model_(std::move(model)),
        options_(std::move(options)),
        reporter_(reporter) {
    world_.guard([this] {
      claim_folder();
      world_.together([this] { open_inputs(); });
      open_device();
      agree_on_inputs();
      const RunRecord record = make_plan();
      start(record);
    });
  }

  World& world() const { return world_; }
  TrainingLoop& loop() { return *loop_; }
  std::int64_t steps_done() const { return steps_done_; }
  std::int64_t total_steps() const { return loop_->total_steps(); }

  std::optional<StepMetrics> step(FunctionRef<bool(double)> go_on) {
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
    if (publishing_) {
      if (due(options_.publish.every.value_or(kDefaultPublishInterval))) {
        const Clock::time_point before = Clock::now();
        publishing_->publish(steps_done_);
        metrics.publish_seconds = std::chrono::duration<double>(Clock::now() - before).count();
      }
      publishing_->report();
    }
    if (loop_->validation_rows() > 0 &&
        due(options_.eval_every.value_or(loop_->steps_per_epoch()))) {
      metrics.eval_loss = loop_->validation_loss(reporter_);
    }
    metrics.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    step_seconds_ += metrics.seconds;
    world_.on_leader([&] {
      folder_->log(metrics);
      reports_->log(metrics);
    });
    if (!std::isfinite(metrics.eval_loss.value_or(0))) {
      fail_diverged("the validation loss is", metrics.step);
    }
    const bool overdue =
        !options_.save_every && world_.any(Clock::now() - saved_time_ >= kSaveInterval);
    if (overdue || due(options_.save_every.value_or(total_steps()))) {
      // One rank puts a whole model together, which would hold up a large run at every save.
      save(adapter_ || world_.group().alone() || steps_done_ == total_steps());
    }
    if (steps_done_ == total_steps()) publish();
    return metrics;
  }

  bool publish() {
    if (!publishing_) return true;
    publishing_->publish(steps_done_);
    return publishing_->confirm(publish_gives_up);
  }

  std::function<bool()> publish_gives_up;

  void save(bool with_result) {
    if (world_.any(!loop_->model().parameters.values_are_finite())) {
      fail_diverged("the weights are", steps_done_);
    }
    if (saved_step_ != steps_done_) saves_->save(steps_done_);
    saved_step_ = steps_done_;
    if (with_result) saves_->write_result(steps_done_);
    if (reports_) reports_->write(steps_done_, {.note = "They are added when the run has ended."});
    saved_time_ = Clock::now();
  }

  static void close(std::unique_ptr<State> state, const std::function<bool()>& go_on) {
    if (!state->reports_ || state->steps_done_ < state->total_steps()) return;
    SampleQuestions questions = state->sample_questions();
    const std::int64_t step = state->steps_done_;
    const Model model = state->model_;
    TrainOptions options = state->options_;
    options.runtime = state->runtime_;
    options.runtime.device = state->gpu_ ? Device::Cuda : Device::Cpu;
    Reporter& reporter = state->reporter_;
    // MPI stays up, and the folder locked.
    const Job job = state->job_;
    const RunFolder folder = std::move(*state->folder_);
    RunReports reports = std::move(*state->reports_);
    state.reset();
    reports.write(step, answer_samples(std::move(questions), model, options, go_on, reporter));
  }

  std::vector<OperationTime> profile() const {
    if (!options_.profile) return {};
    return list_times(profile_, step_seconds_, backend_->compute_type(), gpu_ ? 0 : threads_);
  }

  std::vector<LocalParameter> local_parameters() {
    return list_local_parameters(loop_->model().parameters.pieces(), base(),
                                 options_.parallel.memory.use_orig_params);
  }

 private:
  const Checkpoint& base() const { return Internals::of(model_).checkpoint; }
  Precision precision() const {
    if (runtime_.precision == Precision::Int8) return Precision::Int8;
    return backend_->compute_type() == DType::BF16 ? Precision::BF16 : Precision::F32;
  }

  std::string arithmetic() const {
    return fmt::format("{}{}", precision() == Precision::Int8 ? "int8 and " : "",
                       backend_->compute_type() == DType::BF16 ? "bf16" : "f32");
  }

  SampleQuestions sample_questions() const {
    const Index room = options_.memory_limit.value_or(available_memory() / 2);
    return choose_samples(
        {eval_data_ ? *eval_data_ : *data_, loop_->sample_rows(), loop_->validation_rows() > 0,
         tokenizer_ ? &*tokenizer_ : nullptr, layout_.ranks == 1 || base().weight_bytes() <= room},
        options_.report_samples, reporter_);
  }

  Facts facts() const {
    return {{"Trained parameters", std::to_string(tensors_->parameter_count())},
            {"Training rows", std::to_string(loop_->training_rows())},
            {"Validation rows", std::to_string(loop_->validation_rows())},
            {"Precision", arithmetic()},
            {"Device", backend_->description()},
            {"Ranks", layout_.ranks > 1 ? layout_.description() : "1"}};
  }

  void continue_named_adapter() {
    const ModelPlace& place = Internals::of(model_).place;
    if (!place.adapter.empty() && options_.method == Method::Full) {
      fail_input(
          "{0} is an adapter; to tune all its weights, merge it first: graft export {0} --format "
          "hf",
          place.adapter.string());
    }
    options_.init_adapter = place.adapter_or(options_.init_adapter, "--init-adapter");
    options_.runtime = runtime_for(model_, options_.runtime);
  }

  void claim_folder() {
    world_.together([this] {
      continue_named_adapter();
      check_options(options_);
    });
    world_.set_timeout(options_.parallel.rank_timeout);
    require_same_settings(world_, options_);
    const RankGroup& all = world_.group();
    // The layout must not follow a machine that has fewer ranks than the first.
    const int per_machine = gather_values(all, world_.neighbours().ranks).front();
    world_.together([&] {
      layout_ = choose_layout(options_.parallel, base().spec(), all.size, per_machine);
      if (!all.alone()) check_inputs_are_files(options_);
      world_.leads() ? folder_.emplace(options_, model_.path()) : folder_.emplace(options_.output);
    });
    steps_done_ = saved_step_ = gather_values(all, folder_->resumed_step()).front();
    unix_time_ = gather_values<std::int64_t>(all, std::time(nullptr)).front();
  }

  void open_inputs() {
    if (steps_done_ > 0) earlier_ = RunRecord::read(folder_->record_path(), options_);
    if (earlier_ && !earlier_->shares_prefixes) options_.share_prefixes = false;
    if (earlier_) unix_time_ = earlier_->unix_time;
    if (earlier_ && earlier_->precision == Precision::Int8 &&
        options_.runtime.precision == Precision::Auto) {
      const bool on_gpu = options_.runtime.device == Device::Cuda;
      options_.runtime.precision = on_gpu ? Precision::BF16 : Precision::Int8;
    }
    RuntimeOptions& runtime = runtime_ = options_.runtime;
    if (earlier_ && runtime.device == Device::Auto)
      runtime.device = earlier_->on_gpu ? Device::Cuda : Device::Cpu;
    if (earlier_ && runtime.precision == Precision::Auto) runtime.precision = earlier_->precision;
    const int share_of_cores = std::max(usable_cores() / world_.neighbours().ranks_on_cores, 1);
    threads_ = runtime.threads = runtime.threads == 0 ? share_of_cores : runtime.threads;
    // Before the data is read, which may take minutes.
    gpu_ = choose_gpu(runtime, resident_bytes(options_, base(), layout_), reporter_,
                      world_.neighbours().place);
    open_starting_weights();
    check_options_fit(options_, base(), adapter_ ? &*adapter_ : nullptr, reporter_);
    read_data();
    if (adapter_ && !earlier_)
      adapt_untrained_targets(*adapter_, base(), *data_, tokenizer_, reporter_);
    // Each rank quantises its own part, later.
    if (!running_) running_ = prepare_model(base(), {.recompute = runtime.recompute}, reporter_);
    if (const std::optional<DType> type = quantized_type(runtime.quantize)) {
      warn_of_quantizing(base(), *type, reporter_);
    }
    // A save is in transformers' form, so full tuning has that form from the start.
    if (!adapter_) running_ = running_->with_model_spec();
    tensors_.emplace(*running_, adapter_ ? &*adapter_ : nullptr);
  }

  void open_device() {
    gpu_ = agree_on_gpus(world_, gpu_, runtime_.device == Device::Cuda, reporter_);
    const bool offloads = options_.parallel.memory.offload_to_cpu;
    if (offloads && !gpu_)
      reporter_.warning("--offload-to-cpu has nothing to move, since the device is the CPU");
    world_.together([&] {
      backend_ = make_backend(runtime_, Purpose::Training, gpu_);
      if (offloads && gpu_)
        home_ = make_host_backend({.precision = Precision::F32, .threads = threads_},
                                  Purpose::Training);
    });
    if (!options_.profile) return;
    backend_->set_profile(&profile_);
    if (home_) home_->set_profile(&profile_);
  }

  void agree_on_inputs() {
    if (world_.group().alone()) return;
    require_same(world_, "model", base().fingerprint());
    require_same(world_, "data, template or --max-length", data_->fingerprint());
    require_same(world_, "--eval-data", eval_data_ ? eval_data_->fingerprint() : 0);
    require_same(world_, "adapter to start from", adapter_ ? adapter_fingerprint(*adapter_) : 0);
    require_same(world_, "precision; set --precision", static_cast<std::uint64_t>(precision()));
    require_same(world_, "float type beside int8; set GRAFT_ISA",
                 static_cast<std::uint64_t>(backend_->compute_type()));
    if (layout_.tensor > 1) {
      // A tensor group computes its routing on every rank, and all must round alike.
      if (gpu_) {
        require_same(world_, "kind of GPU, which --tensor-parallel forbids",
                     hash_text(gpu_->name + gpu_software()));
      } else {
        require_same(world_, "instruction set, which --tensor-parallel forbids; set GRAFT_ISA",
                     static_cast<std::uint64_t>(best_isa()));
      }
    }
  }

  RunRecord make_plan() {
    mesh_.emplace(layout_, world_.group());
    if (gpu_) mesh_->connect_gpus(*backend_, home_ != nullptr);
    world_.together([this] {
      loop_.emplace(options_, *tensors_, *data_, eval_data_ ? &*eval_data_ : nullptr, world_,
                    *mesh_, Memories{*backend_, home_ ? *home_ : *backend_});
    });
    const std::string layout = layout_.ranks > 1 ? layout_.description() : "";
    std::optional<MemoryPlan> earlier_plan;
    if (earlier_ && earlier_->layout == layout) {
      earlier_plan = {earlier_->micro_tokens, earlier_->recomputed_blocks};
    }
    plan_ = loop_->plan(earlier_plan);
    return {.model = Internals::of(model_).name,
            .model_fingerprint = base().fingerprint(),
            .data_fingerprint = data_->fingerprint(),
            .unix_time = unix_time_,
            .steps = total_steps(),
            .precision = precision(),
            .on_gpu = gpu_.has_value(),
            .shares_prefixes = loop_->shares_prefixes(),
            .micro_tokens = plan_.micro_tokens,
            .recomputed_blocks = plan_.recomputed_blocks,
            .layout = layout};
  }

  void start(const RunRecord& record) {
    RankModel& model = loop_->model();
    const ResultDetails details{base(), record.model, usage_};
    saves_.emplace(world_, *folder_, *tensors_, model.parameters, details);
    if (!options_.publish.urls.empty()) {
      publishing_.emplace(options_, world_, *tensors_, model.parameters, details, reporter_);
    }
    world_.on_leader([&] {
      if (earlier_) record.check_continues(*earlier_, folder_->path(), reporter_);
      if (steps_done_ > total_steps()) {
        fail_input(
            "{} is saved at step {}, beyond the {} steps asked for; raise --steps or --epochs",
            folder_->path().string(), steps_done_, total_steps());
      }
      saves_->check_space(reporter_);
    });
    world_.together([&] {
      if (!earlier_) return model.start(plan_, saves_->values_at(0), threads_, reporter_);
      read_save([&](const Path& /*save*/) {
        model.start(plan_, saves_->values_at(steps_done_), threads_, reporter_);
        saves_->read_moments(steps_done_);
      });
    });
    world_.on_leader([&] {
      folder_->begin();
      record.write(folder_->record_path(), options_);
      reports_.emplace(folder_->metrics_path(), describe_run(options_, record, facts()),
                       earlier_.has_value(), reporter_);
    });
    require_shared_file(world_, folder_->record_path());
    // The process may have died between the save and the result.
    const bool finished = steps_done_ == total_steps();
    if (earlier_ && (finished || adapter_ || layout_.ranks == 1)) saves_->write_result(steps_done_);
    const std::vector<MemoryPlan> plans = gather_values(world_.group(), plan_);
    if (!finished) announce(std::ranges::max(plans, {}, &MemoryPlan::total_bytes));
    if (earlier_ && publishing_) publishing_->publish(steps_done_);
    if (finished) publish();
  }

  void read_save(FunctionRef<void(const Path&)> read) const {
    const Path save = folder_->save_path(steps_done_);
    try {
      read(save);
    } catch (const InputError& error) {
      fail_input("{}. If the save is damaged, remove {} to resume from the one before",
                 error.what(), save.string());
    }
  }

  // A save is an ordinary adapter or model in f32, so resuming opens it as one. Only a model that
  // several ranks saved is not.
  void open_starting_weights() {
    const auto open = [this](const Path& folder) {
      if (options_.method != Method::Full) {
        adapter_ = read_adapter(folder, base(), reporter_);
      } else if (!holds_shards(folder)) {
        running_ = Checkpoint::open(folder, reporter_);
      }
    };
    if (steps_done_ > 0) {
      read_save(open);
    } else if (!options_.init_adapter.empty()) {
      open(options_.init_adapter);
      Internals::of(model_).base_check.check(options_.init_adapter);
    } else if (options_.method != Method::Full) {
      adapter_ = make_adapter(base(), new_adapter_settings(options_));
    }
    if (!adapter_) return;
    adapter_ = adapter_in_stored_order(*adapter_, base());
    adapter_->dropout = options_.dropout;
  }

  void read_data() {
    Usage usage = Usage::load(model_.path(), options_.init_adapter, options_.chat);
    // A run goes on with the prompts that it began with, whatever it inherited then.
    if (earlier_) {
      usage.record = UsageRecord::read(folder_->save_path(steps_done_)).value_or(UsageRecord());
    }
    if (options_.data.raw) usage.record.prompt.raw = RawPrompts::None;
    TextFrontEnd text(std::move(usage), base().spec(), reporter_, unix_time_);
    data_.emplace(text.load(options_.data, threads_));
    usage_ = text.usage_after(*data_, options_.data);
    if (!options_.eval_data.empty())
      eval_data_.emplace(text.load(eval_options(options_), threads_));
    if (text.is_loaded()) tokenizer_ = text.chat().assets().tokenizer;
    if (!adapter_ || !world_.leads()) return;
    BaseRecord& recorded =
        usage_.record.base.emplace(record_base(base(), Internals::of(model_).name));
    recorded.quantize = options_.runtime.quantize;
    recorded.recompute = options_.runtime.recompute;
  }

  void announce(const MemoryPlan& plan) {
    reporter_.notice(fmt::format("Training {} parameters on {} rows for {} step{}, in {} on {}",
                                 tensors_->parameter_count(), loop_->training_rows(), total_steps(),
                                 total_steps() == 1 ? "" : "s", arithmetic(),
                                 backend_->description()));
    if (precision() == Precision::Int8 && !multiplies_bytes(best_isa())) {
      reporter_.warning(
          "--precision int8 gains little or nothing without VNNI or Arm's dot products");
    }
    announce_ranks(world_, options_, layout_, loop_->training_rows(), reporter_);
    reporter_.notice(fmt::format(
        "Memory: at most {}{}, with passes of {} tokens and {} of {} blocks "
        "recomputed",
        format_bytes_rounded_up(plan.total_bytes), layout_.ranks > 1 ? " a rank" : "",
        plan.micro_tokens, plan.recomputed_blocks, loop_->model().weights.share().blocks.count));
    if (steps_done_ > 0) reporter_.notice(fmt::format("Resuming after step {}", steps_done_));
    if (adapter_) advise_on_adapter_names(base(), folder_->path(), reporter_);
    advise_on_length(options_, total_steps(), loop_->warmup_steps(), reporter_);
  }

  // All ranks know the same figures.
  void fail_diverged(std::string_view what, std::int64_t step) {
    world_.on_leader([&] {
      fail("{} not finite at step {}; {}. A lower --lr usually helps", what, step,
           saved_step_ > 0 ? fmt::format("the last good save, of step {}, stays in {}", saved_step_,
                                         folder_->path().string())
                           : "nothing was saved");
    });
  }

  Job job_;
  World& world_;
  Model model_;
  TrainOptions options_;
  Reporter& reporter_;
  RankLayout layout_;
  std::optional<RunFolder> folder_;
  std::optional<RunRecord> earlier_;
  std::int64_t steps_done_ = 0;
  std::int64_t saved_step_ = 0;
  std::int64_t unix_time_ = 0;
  Clock::time_point saved_time_ = Clock::now();
  int threads_ = 1;
  RuntimeOptions runtime_;
  std::optional<Gpu> gpu_;
  Profile profile_;
  double step_seconds_ = 0;
  std::unique_ptr<Backend> backend_;
  /// Null unless the shards are offloaded.
  std::unique_ptr<Backend> home_;
  std::optional<AdapterData> adapter_;
  /// The base as it runs, or the save that full tuning goes on from.
  std::optional<Checkpoint> running_;
  std::optional<Dataset> data_;
  std::optional<Dataset> eval_data_;
  SavedUsage usage_;
  /// Absent if the rows needed none.
  std::optional<Tokenizer> tokenizer_;
  std::optional<TrainedTensors> tensors_;
  std::optional<Mesh> mesh_;
  std::optional<TrainingLoop> loop_;
  MemoryPlan plan_;
  std::optional<RunSaves> saves_;
  std::optional<Publishing> publishing_;
  /// The first rank's.
  std::optional<RunReports> reports_;
};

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

StepMetrics Trainer::step() {
  return *step([](double /*share*/) { return true; });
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
