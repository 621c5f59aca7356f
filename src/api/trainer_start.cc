#include "api/trainer_state.h"

#include "backend/cpu/isa.h"
#include "backend/precision.h"
#include "base/units.h"
#include "config/training.h"
#include "platform/machine.h"
#include "train/advice.h"
#include "train/agreement.h"
#include "train/describe_run.h"
#include "train/gpu_choice.h"
#include "weights/identity.h"

namespace graft {
namespace {

// A model that is named by an adapter is trained on from there.
void continue_named_adapter(const Model& model, TrainOptions& options) {
  const ModelPlace& place = Internals::of(model).place;
  if (!place.adapter.empty() && options.method == Method::Full) {
    fail_input(
        "{0} is an adapter; to tune all its weights, merge it first: graft export {0} --format hf",
        place.adapter.string());
  }
  options.init_adapter = place.adapter_or(options.init_adapter, option("init-adapter"));
  options.runtime = runtime_for(model, options.runtime);
}

Precision settled_precision(Precision asked, const Backend& backend) {
  if (is_8_bit(asked)) return asked;
  return backend.compute_type() == DType::BF16 ? Precision::BF16 : Precision::F32;
}

void agree_on_inputs(World& world, const RunInputs& inputs) {
  require_same(world, "model", inputs.base.fingerprint());
  require_same(world, format_message("data, template or @max-length"), inputs.data->fingerprint());
  require_same(world, option("eval-data"), inputs.eval_data ? inputs.eval_data->fingerprint() : 0);
  require_same(world, "adapter to start from",
               inputs.adapter ? adapter_fingerprint(*inputs.adapter) : 0);
}

}  // namespace

Trainer::State::State(Model model, TrainOptions options, Reporter& reporter, Job job)
    : job_(std::move(job)),
      model_(std::move(model)),
      options_(std::move(options)),
      reporter_(reporter) {
  world().guard([this] {
    world().together([this] { continue_named_adapter(model_, options_); });
    const RunClaim& claim = claim_.emplace(world(), model_, options_, reporter_);
    steps_done_ = claim.resumed_step;
    RuntimeOptions runtime = claim.earlier ? claim.earlier->carry_over(options_) : options_.runtime;
    const Neighbours& neighbours = world().neighbours();
    if (runtime.threads == 0)
      runtime.threads = std::max(usable_cores() / neighbours.ranks_on_cores, 1);
    std::optional<Gpu> gpu;
    world().together([&] {
      // Before the data is read, which may take minutes.
      gpu = choose_gpu(runtime, resident_bytes(options_, stored_base(), claim.layout), reporter_,
                       neighbours.place);
      inputs_.emplace(model_, options_, runtime, claim, world().leads(), reporter_);
    });
    open_runtime(runtime, gpu);
    start(runtime);
  });
}

void Trainer::State::open_runtime(const RuntimeOptions& runtime, std::optional<Gpu> gpu) {
  gpu = agree_on_gpus(world(), gpu, runtime.device == Device::Cuda, reporter_);
  const bool offloads = options_.parallel.memory.offload_to_cpu;
  if (offloads && !gpu) {
    reporter_.warning(
        format_message("@offload-to-cpu has nothing to move, since the device is the CPU"));
  }
  Devices devices;
  world().together([&] {
    devices = {make_backend(runtime, Purpose::Training, gpu)};
    if (offloads && gpu) {
      devices.home = make_host_backend({.precision = Precision::F32, .threads = runtime.threads},
                                       Purpose::Training);
    }
  });
  const Precision precision = settled_precision(runtime.precision, *devices.device);
  if (options_.profile) {
    if (is_8_bit(precision)) timing_.operations.name_low_precision(precision_name(precision));
    timing_.cpu_threads = gpu ? 0 : runtime.threads;
    devices.device->set_profile(&timing_.operations);
    devices.home->set_profile(&timing_.operations);
  }
  if (!world().group().alone()) {
    agree_on_inputs(world(), *inputs_);
    require_same_arithmetic(world(), claim_->layout, precision, devices.device->compute_type(),
                            gpu);
  }

  Mesh mesh(claim_->layout, world().group());
  if (gpu) mesh.connect_gpus(*devices.device, offloads);
  world().together([&] {
    runtime_.emplace(devices, std::move(mesh), *inputs_->running, inputs_->adapter,
                     WeightSettings{true, quantized_type(runtime.quantize), options_.parallel});
    loop_.emplace(options_, *runtime_, *inputs_->data,
                  inputs_->eval_data ? &*inputs_->eval_data : nullptr, world());
  });
}

void Trainer::State::start(const RuntimeOptions& runtime) {
  const std::optional<RunRecord>& earlier = claim_->earlier;
  RunFolder& folder = *claim_->folder;
  const Backend& backend = runtime_->backend();
  const TrainedTensors& tensors = runtime_->base().tensors();
  const std::string layout = world().group().alone() ? "" : claim_->layout.description();
  std::optional<MemoryPlan> earlier_plan;
  if (earlier && earlier->layout == layout)
    earlier_plan = {earlier->micro_batch_tokens, earlier->checkpointed_blocks};
  const MemoryPlan& plan = loop_->plan(earlier_plan);
  RunRecord record = {.model = Internals::of(model_).name,
                      .model_fingerprint = stored_base().fingerprint(),
                      .data_fingerprint = inputs_->data->fingerprint(),
                      .unix_time = claim_->unix_time,
                      .steps = total_steps(),
                      .precision = settled_precision(runtime.precision, backend),
                      .on_gpu = backend.caps().has_own_memory,
                      .shares_prefixes = loop_->shares_prefixes(),
                      .micro_batch_tokens = plan.micro_batch_tokens,
                      .checkpointed_blocks = plan.checkpointed_blocks,
                      .layout = layout};

  const ResultDetails details{inputs_->base, record.model, inputs_->usage};
  parameters_.emplace(runtime_->base(), runtime_->memories().home);
  checkpointer_.emplace(world(), folder, tensors, *parameters_, details);
  if (!options_.publish.urls.empty())
    publishing_.emplace(options_, world(), tensors, *parameters_, details, reporter_);
  world().on_leader([&] {
    record.model_digest = weights_digest(stored_base());
    if (!options_.init_adapter.empty())
      record.init_adapter_digest = adapter_digest(options_.init_adapter);
    if (earlier) record.check_continues(*earlier, folder.path(), reporter_);
    if (steps_done_ > total_steps()) {
      fail_input("{} is saved at step {}, beyond the {} steps asked for; raise @steps or @epochs",
                 folder.path().string(), steps_done_, total_steps());
    }
    checkpointer_->check_space(
        options_.optimizer, checkpoints_to_come(options_, steps_done_, total_steps()), reporter_);
  });
  world().together([&] {
    runtime_->load(runtime.threads, reporter_);
    runtime_->pipeline().reserve(plan.pass);
    parameters_->prepare(options_.optimizer);
    parameters_->set_steps(options_.optimizer, steps_done_);
    if (!earlier) return checkpointer_->restore(0);
    claim_->read_checkpoint(
        [&](const Path& /*checkpoint*/) { checkpointer_->restore(steps_done_); });
  });

  const RunSettings settings = config::run_settings(options_);
  world().on_leader([&] {
    folder.begin();
    record.write(folder.record_path(), settings);
  });
  require_shared_file(world(), folder.record_path());
  std::string arithmetic = backend.compute_type() == DType::BF16 ? "bf16" : "f32";
  if (is_8_bit(record.precision))
    arithmetic = fmt::format("{} and {}", precision_name(record.precision), arithmetic);
  const Facts facts = {{"Trained parameters", std::to_string(tensors.parameter_count())},
                       {"Training rows", std::to_string(loop_->training_rows())},
                       {"Validation rows", std::to_string(loop_->validation_rows())},
                       {"Precision", arithmetic},
                       {"Device", backend.description()},
                       {"Ranks", layout.empty() ? "1" : layout}};
  output_.emplace(world(), folder, *checkpointer_, describe_run(options_, settings, record, facts),
                  steps_done_, reporter_);

  const bool finished = steps_done_ == total_steps();
  if (earlier && (finished || inputs_->adapter || layout.empty())) output_->restore_result();
  const std::vector<MemoryPlan> plans = gather_values(world().group(), plan);
  if (!finished)
    announce(std::ranges::max(plans, {}, &MemoryPlan::total_bytes), record, arithmetic);
  if (earlier && publishing_) publishing_->publish(steps_done_);
  if (finished) publish();
}

void Trainer::State::announce(const MemoryPlan& plan, const RunRecord& record,
                              const std::string& arithmetic) {
  reporter_.notice(fmt::format("Training {} parameters on {} rows for {} step{}, in {} on {}",
                               runtime_->base().tensors().parameter_count(), loop_->training_rows(),
                               total_steps(), total_steps() == 1 ? "" : "s", arithmetic,
                               runtime_->backend().description()));
  if (record.precision == Precision::Int8 && !multiplies_int8(best_isa())) {
    reporter_.warning(format_message(
        "@precision=int8 gains little or nothing without VNNI or Arm's dot products"));
  }
  announce_ranks(world(), options_, claim_->layout, loop_->training_rows(), reporter_);
  reporter_.notice(
      fmt::format("Memory: at most {}{}, with micro-batches of {} tokens and activation "
                  "checkpointing on {} of {} blocks",
                  format_bytes_rounded_up(plan.total_bytes), record.layout.empty() ? "" : " a rank",
                  plan.micro_batch_tokens, plan.checkpointed_blocks,
                  runtime_->base().on_rank().model_shard().blocks.count));
  if (claim_->folder->replaces()) {
    reporter_.notice(fmt::format("The earlier result stays in {} until this run has finished",
                                 options_.output.string()));
  }
  if (steps_done_ > 0) reporter_.notice(fmt::format("Resuming after step {}", steps_done_));
  if (inputs_->adapter) advise_on_adapter_names(inputs_->base, reporter_);
  advise_on_length(options_, total_steps(), loop_->warmup_steps(), reporter_);
}

}  // namespace graft
