#include <ctime>

#include "adapters/base_record.h"
#include "adapters/vocabulary.h"
#include "api/text_front_end.h"
#include "api/trainer_state.h"
#include "backend/cpu/isa.h"
#include "backend/precision.h"
#include "base/units.h"
#include "config/training.h"
#include "model/adapter_order.h"
#include "parallel/layout_choice.h"
#include "platform/machine.h"
#include "runtime/devices.h"
#include "train/advice.h"
#include "train/agreement.h"
#include "train/describe_run.h"
#include "train/gpu_choice.h"
#include "train/options.h"
#include "train/untrained_targets.h"
#include "weights/identity.h"

namespace graft {

Trainer::State::State(Model model, TrainOptions options, Reporter& reporter, Job job)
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
    start(make_plan());
  });
}

void Trainer::State::continue_named_adapter() {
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

void Trainer::State::claim_folder() {
  world_.together([this] {
    continue_named_adapter();
    config::check_options(options_);
  });
  world_.set_timeout(options_.parallel.rank_timeout);
  require_same_settings(world_, config::run_settings(options_));
  const RankGroup& all = world_.group();
  // The layout must not follow a machine that has fewer ranks than the first.
  const int per_machine = gather_values(all, world_.neighbours().ranks).front();
  world_.together([&] {
    layout_ = choose_layout(options_.parallel, base().spec(), all.size, per_machine);
    if (!all.alone()) check_inputs_are_files(options_);
    if (world_.leads()) folder_.emplace(options_, config::run_settings(options_), model_.path());
  });
  const bool replaces = world_.any(folder_ && folder_->replaces());
  if (!folder_) folder_.emplace(options_.output, replaces);
  if (replaces && options_.resume) {
    reporter_.notice(
        fmt::format("Going on with the run in {}. To resume the one that it is to replace, "
                    "remove that folder",
                    folder_->path().string()));
  }
  steps_done_ = gather_values(all, folder_->resumed_step()).front();
  unix_time_ = gather_values<std::int64_t>(all, std::time(nullptr)).front();
}

void Trainer::State::open_inputs() {
  if (steps_done_ > 0)
    earlier_ = RunRecord::read(folder_->record_path(), config::run_settings(options_));
  if (earlier_) unix_time_ = earlier_->unix_time;
  RuntimeOptions& runtime = runtime_ = earlier_ ? earlier_->carry_over(options_) : options_.runtime;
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

void Trainer::State::open_device() {
  gpu_ = agree_on_gpus(world_, gpu_, runtime_.device == Device::Cuda, reporter_);
  const bool offloads = options_.parallel.memory.offload_to_cpu;
  if (offloads && !gpu_)
    reporter_.warning("--offload-to-cpu has nothing to move, since the device is the CPU");
  world_.together([&] {
    backend_ = make_backend(runtime_, Purpose::Training, gpu_);
    if (offloads && gpu_)
      home_ =
          make_host_backend({.precision = Precision::F32, .threads = threads_}, Purpose::Training);
  });
  if (!options_.profile) return;
  if (is_8_bit(precision())) profile_.name_low_precision(precision_name(precision()));
  backend_->set_profile(&profile_);
  if (home_) home_->set_profile(&profile_);
}

void Trainer::State::agree_on_inputs() {
  if (world_.group().alone()) return;
  require_same(world_, "model", base().fingerprint());
  require_same(world_, "data, template or --max-length", data_->fingerprint());
  require_same(world_, "--eval-data", eval_data_ ? eval_data_->fingerprint() : 0);
  require_same(world_, "adapter to start from", adapter_ ? adapter_fingerprint(*adapter_) : 0);
  require_same_arithmetic(world_, layout_, precision(), backend_->compute_type(), gpu_);
}

RunRecord Trainer::State::make_plan() {
  mesh_.emplace(layout_, world_.group());
  if (gpu_) mesh_->connect_gpus(*backend_, home_ != nullptr);
  world_.together([this] {
    loop_.emplace(options_, *tensors_, *data_, eval_data_ ? &*eval_data_ : nullptr, world_, *mesh_,
                  Memories{*backend_, home_ ? *home_ : *backend_});
  });
  const std::string layout = layout_.ranks > 1 ? layout_.description() : "";
  std::optional<MemoryPlan> earlier_plan;
  if (earlier_ && earlier_->layout == layout) {
    earlier_plan = {earlier_->micro_batch_tokens, earlier_->checkpointed_blocks};
  }
  plan_ = loop_->plan(earlier_plan);
  return {.model = Internals::of(model_).name,
          .model_fingerprint = stored_base().fingerprint(),
          .data_fingerprint = data_->fingerprint(),
          .unix_time = unix_time_,
          .steps = total_steps(),
          .precision = precision(),
          .on_gpu = gpu_.has_value(),
          .shares_prefixes = loop_->shares_prefixes(),
          .micro_batch_tokens = plan_.micro_batch_tokens,
          .checkpointed_blocks = plan_.checkpointed_blocks,
          .layout = layout};
}

void Trainer::State::start(RunRecord record) {
  RankModel& model = loop_->model();
  const ResultDetails details{base(), record.model, usage_};
  saves_.emplace(world_, *folder_, *tensors_, model.parameters, details);
  if (!options_.publish.urls.empty()) {
    publishing_.emplace(options_, world_, *tensors_, model.parameters, details, reporter_);
  }
  world_.on_leader([&] {
    record.model_digest = weights_digest(stored_base());
    if (!options_.init_adapter.empty())
      record.init_adapter_digest = adapter_digest(options_.init_adapter);
    if (earlier_) record.check_continues(*earlier_, folder_->path(), reporter_);
    if (steps_done_ > total_steps()) {
      fail_input("{} is saved at step {}, beyond the {} steps asked for; raise --steps or --epochs",
                 folder_->path().string(), steps_done_, total_steps());
    }
    saves_->check_space(checkpoints_to_come(options_, steps_done_, total_steps()), reporter_);
  });
  world_.together([&] {
    if (!earlier_) return model.start(plan_, saves_->values_at(0), threads_, reporter_);
    read_checkpoint([&](const Path& /*save*/) {
      model.start(plan_, saves_->values_at(steps_done_), threads_, reporter_);
      saves_->read_moments(steps_done_);
    });
  });
  world_.on_leader([&] {
    folder_->begin();
    record.write(folder_->record_path(), config::run_settings(options_));
  });
  require_shared_file(world_, folder_->record_path());
  output_.emplace(world_, *folder_, *saves_,
                  describe_run(options_, config::run_settings(options_), record, facts()),
                  steps_done_, reporter_);
  const bool finished = steps_done_ == total_steps();
  if (earlier_ && (finished || adapter_ || layout_.ranks == 1)) output_->restore_result();
  const std::vector<MemoryPlan> plans = gather_values(world_.group(), plan_);
  if (!finished) announce(std::ranges::max(plans, {}, &MemoryPlan::total_bytes));
  if (earlier_ && publishing_) publishing_->publish(steps_done_);
  if (finished) publish();
}

void Trainer::State::read_checkpoint(FunctionRef<void(const Path&)> read) const {
  const Path save = folder_->checkpoint_path(steps_done_);
  try {
    read(save);
  } catch (const InputError& error) {
    fail_input("{}. If the save is damaged, remove {} to resume from the one before", error.what(),
               save.string());
  }
}

// A save is an ordinary adapter or model in f32, so resuming opens it as one. Only a model that
// several ranks saved is not.
void Trainer::State::open_starting_weights() {
  const auto open = [this](const Path& folder) {
    if (options_.method != Method::Full) {
      adapter_ = read_adapter(folder, stored_base(), reporter_);
    } else if (!holds_shards(folder)) {
      running_ = ModelWeights::open(folder, reporter_);
    }
  };
  if (steps_done_ > 0) {
    read_checkpoint(open);
  } else if (!options_.init_adapter.empty()) {
    open(options_.init_adapter);
    Internals::of(model_).base_check.check(options_.init_adapter);
  } else if (options_.method != Method::Full) {
    adapter_ = make_adapter(base(), new_adapter_settings(options_));
  }
  if (!adapter_) return;
  resized_ = model_for(&*adapter_, stored_base());
  adapter_ = adapter_in_stored_order(*adapter_, base());
  adapter_->dropout = options_.dropout;
}

void Trainer::State::read_data() {
  Usage usage = Usage::load(model_.path(), options_.init_adapter, options_.chat);
  // A run goes on with the prompts that it began with, whatever it inherited then.
  if (earlier_) {
    usage.record = UsageRecord::read(folder_->checkpoint_path(steps_done_)).value_or(UsageRecord());
  }
  if (options_.data.raw) usage.record.prompt.raw = RawPrompts::None;
  const std::string& given = options_.data.prompt_template;
  if (options_.data.raw || (!given.empty() && given != usage.record.columns.prompt_template)) {
    usage.record.prompt.frame = {};
  }
  TextFrontEnd text(std::move(usage), base().spec(), reporter_, unix_time_);
  data_.emplace(text.load(options_.data, threads_));
  if (!earlier_) text.check_rows_are_whole(*data_, options_.data);
  usage_ = text.usage_after(*data_, options_.data);
  if (!options_.eval_data.empty()) eval_data_.emplace(text.load(eval_options(options_), threads_));
  if (eval_data_ && !earlier_) text.check_rows_are_whole(*eval_data_, eval_options(options_));
  if (text.is_loaded()) tokenizer_ = text.chat().assets().tokenizer;
  if (!adapter_ || !world_.leads()) return;
  usage_.keep_sampling_of(options_.init_adapter);
  BaseRecord& recorded =
      usage_.record.base.emplace(record_base(stored_base(), Internals::of(model_).name));
  recorded.quantize = options_.runtime.quantize;
  recorded.recompute = options_.runtime.recompute;
}

Precision Trainer::State::precision() const {
  if (is_8_bit(runtime_.precision)) return runtime_.precision;
  return backend_->compute_type() == DType::BF16 ? Precision::BF16 : Precision::F32;
}

std::string Trainer::State::arithmetic() const {
  const char* floats = backend_->compute_type() == DType::BF16 ? "bf16" : "f32";
  return is_8_bit(precision()) ? fmt::format("{} and {}", precision_name(precision()), floats)
                               : floats;
}

Facts Trainer::State::facts() const {
  return {{"Trained parameters", std::to_string(tensors_->parameter_count())},
          {"Training rows", std::to_string(loop_->training_rows())},
          {"Validation rows", std::to_string(loop_->validation_rows())},
          {"Precision", arithmetic()},
          {"Device", backend_->description()},
          {"Ranks", layout_.ranks > 1 ? layout_.description() : "1"}};
}

void Trainer::State::announce(const MemoryPlan& plan) {
  reporter_.notice(fmt::format("Training {} parameters on {} rows for {} step{}, in {} on {}",
                               tensors_->parameter_count(), loop_->training_rows(), total_steps(),
                               total_steps() == 1 ? "" : "s", arithmetic(),
                               backend_->description()));
  if (precision() == Precision::Int8 && !multiplies_int8(best_isa())) {
    reporter_.warning(
        "--precision int8 gains little or nothing without VNNI or Arm's dot products");
  }
  announce_ranks(world_, options_, layout_, loop_->training_rows(), reporter_);
  reporter_.notice(
      fmt::format("Memory: at most {}{}, with passes of {} tokens and {} of {} blocks "
                  "recomputed",
                  format_bytes_rounded_up(plan.total_bytes), layout_.ranks > 1 ? " a rank" : "",
                  plan.micro_batch_tokens, plan.checkpointed_blocks,
                  loop_->model().weights.model_shard().blocks.count));
  if (folder_->replaces()) {
    reporter_.notice(fmt::format("The earlier result stays in {} until this run has finished",
                                 options_.output.string()));
  }
  if (steps_done_ > 0) reporter_.notice(fmt::format("Resuming after step {}", steps_done_));
  if (adapter_) advise_on_adapter_names(base(), reporter_);
  advise_on_length(options_, total_steps(), loop_->warmup_steps(), reporter_);
}

}  // namespace graft
