#include "config/training.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "data/sources.h"
#include "train/options.h"

namespace graft::config {
namespace {

// Far above real use, and low enough that no product of two overflows.
constexpr std::int64_t kMaxCount = 2'000'000'000;

Range count() { return from_to(1, kMaxCount); }

// The formatter would give each of an entry's properties a line.
// clang-format off
void add_method(RunSchema run, TrainOptions& o) {
  const bool lora = o.method == Method::Lora;
  const bool is_new = lora && o.init_adapter.empty();
  NewAdapter adapter = new_adapter_settings(o);
  std::ranges::sort(adapter.targets);
  run.section("What is trained");
  run.add(kFixed, "--method", choice(o.method, "lora|full"), "An adapter, or every weight");
  run.add(kFixed, "--init-adapter DIR", o.init_adapter,
          "Start from this adapter, with its rank, scale and targets")
      .resolves_to(!o.init_adapter.empty()).recorded_if(lora);
  run.add(kFixed, "--rank N", o.rank, "The adapter's rank").in(from_to(1, kMaxLoraRank))
      .resolves_to(adapter.rank).recorded_if(is_new);
  run.add(kFixed, "--alpha A", o.alpha, "The adapter's scale is alpha / rank").in(above_zero())
      .resolves_to(adapter.alpha).by_default("twice the rank").recorded_if(is_new);
  run.add(kFixed, "--rslora", o.rslora, "Scale by alpha / sqrt(rank) instead").recorded_if(is_new);
  run.add(kFixed, "--targets NAME,...", o.targets, "Module names, all-linear, experts or router")
      .resolves_to(adapter.targets).recorded_if(is_new);
  run.add(kFixed, "--dropout P", o.dropout, "Dropout on the adapter's input").in(in_f32(fraction()))
      .recorded_if(lora);
}

void add_steps(RunSchema run, TrainOptions& o) {
  run.section("Steps");
  run.add(kFixed, "--batch-size N", o.batch_size, "Rows per step, over all ranks").in(count());
  run.add(kSameOnRanks, "--epochs E", o.epochs, "Passes over the data").in(above_zero())
      .by_default("1").instead_of("steps");
  run.add(kSameOnRanks, "--steps N", o.steps, "Optimizer steps, over as many epochs as they need")
      .in(count()).instead_of("epochs");
  run.add(kFixed, "--seed S", o.seed, "The seed of the order, first weights and dropout");
  run.add(kFixed, "--no-shuffle", inverted(o.shuffle), "Take the rows in file order");
  run.add(kSameOnRanks, "--no-share-prefixes", inverted(o.share_prefixes),
          "Compute each row whole, even if others begin alike");
}

void add_optimizer(RunSchema run, TrainOptions& o) {
  const auto set_betas = [&o](std::string_view text) {
    std::vector<std::string> both;
    read_value(text, both);
    if (both.size() != 2) refuse_value(text, "two numbers such as 0.9,0.999");
    read_value(both[0], o.beta1);
    read_value(both[1], o.beta2);
  };
  const auto betas = [&o] { return Json::array({o.beta1, o.beta2}); };
  const auto is_warmup = [](double w) {
    return w >= 0 && w <= kMaxCount && (w < 1 || w == std::floor(w));
  };
  const bool adamw = o.optimizer == Optimizer::AdamW;
  run.section("Optimizer");
  run.add(kFixed, "--optimizer", choice(o.optimizer, "adamw|sgd"),
          "The update rule, as in PyTorch");
  run.add(kFixed, "--lr RATE", o.learning_rate, "The peak learning rate").in(at_least(0))
      .resolves_to(peak_learning_rate(o)).by_default("2e-4; 2e-5 for full");
  run.add(kFixed, "--betas B1,B2", Field{"tuple[float, float]", set_betas, betas}, "AdamW's betas")
      .in(fraction()).recorded_if(adamw);
  run.add(kFixed, "--eps E", o.epsilon, "AdamW's epsilon").in(in_f32(above_zero()))
      .recorded_if(adamw);
  run.add(kFixed, "--schedule", choice(o.schedule, "cosine|linear|constant"),
          "The learning rate after the warm-up, as in transformers");
  run.add(kFixed, "--warmup W", o.warmup, "The length of the warm-up")
      .in({"a whole number of steps, or a fraction below 1", is_warmup});
  run.add(kFixed, "--weight-decay D", o.weight_decay, "Decay of all but biases and norms")
      .in(at_least(0));
  run.add(kFixed, "--clip NORM", o.clip, "The max gradient norm; 0 for no limit").in(at_least(0));
  run.section("Mixtures of experts");
  run.add(kFixed, "--router-aux-loss C", o.router_aux_loss, "The factor on the load-balancing loss")
      .in(in_f32(at_least(0))).null_if(o.router_aux_loss == 0);
  run.add(kFixed, "--moe-combine-gradient", choice(o.moe_combine_gradient, "serial|plane"),
          "The order of the sums in the routing weights' gradient").by_default("serial")
      .null_if(o.moe_combine_gradient != MoeCombineGradientStrategy::Plane);
}

void add_memory(RunSchema run, TrainOptions& o) {
  Field micro = field(o.micro_tokens);
  micro.set = [&o](std::string_view text) {
    text == "auto" ? o.micro_tokens.reset() : read_value(text, o.micro_tokens);
  };
  run.section("Memory");
  run.add(kFree, "--memory-limit SIZE", size(o.memory_limit), "The max memory, as in 8GB or 1.5GiB")
      .in(above_zero()).by_default("what the machine has free");
  run.add(kSameOnRanks, "--micro-tokens N", std::move(micro),
          "The max tokens in a micro-batch; larger steps use gradient accumulation").in(count())
      .by_default("auto").in_python(R"(int | Literal["auto"])");
  run.add(kSameOnRanks, "--checkpointing", choice(o.checkpointing, "auto|on|off"),
          "Activation checkpointing; auto picks the fastest plan that fits");
}

void add_ranks(RunSchema run, ParallelOptions& o, std::optional<int>& ranks) {
  const auto add = [&](Resume rule, const char* usage, auto&& target, const char* help) -> Option& {
    // Python trains in one process.
    return run.add(rule, usage, std::forward<decltype(target)>(target), help).not_in_python();
  };
  MemoryConfig& memory = o.memory;
  run.section("Many ranks");
  add(kFree, "--ranks N", ranks, "The number of ranks").in(at_least(1))
      .by_default("the launcher's, or 1");
  add(kSameOnRanks, "--shard", choice(o.shard, "full|grad-op|none|hybrid"),
      "What data-parallel ranks shard, as in FSDP");
  add(kSameOnRanks, "--shard-group N", o.shard_group, "Ranks in a hybrid group")
      .by_default("a machine's");
  add(kSameOnRanks, "--tensor-parallel N", o.tensor_parallel, "Ranks that split each layer");
  add(kSameOnRanks, "--expert-parallel N", o.expert_parallel, "Ranks that split the experts");
  add(kSameOnRanks, "--pipeline-parallel N", o.pipeline_parallel, "Stages that split the blocks");
  add(kSameOnRanks, "--limit-all-gathers", memory.limit_all_gathers, "Gather two blocks at most")
      .instead_of("no-limit-all-gathers");
  add(kSameOnRanks, "--no-limit-all-gathers", inverted(memory.limit_all_gathers),
      "Gather all blocks as a micro-batch starts").instead_of("limit-all-gathers");
  add(kSameOnRanks, "--use-orig-params", memory.use_orig_params, "Shard each tensor by its rows");
  run.add(kSameOnRanks, "--offload-to-cpu", memory.offload_to_cpu, "Keep shards in host memory");
  add(kFree, "--rank-timeout SECONDS", o.rank_timeout, "End the job if a rank is silent this long")
      .in(at_least(2));
}

void add_saving(RunSchema run, TrainOptions& o) {
  run.section("Validation and checkpoints");
  run.add(kInput, "--eval-data DATA", paths(o.eval_data, o.more_eval_data), "Rows to validate on")
      .instead_of("eval-fraction");
  run.add(kInput, "--eval-split NAME", o.eval_split,
          "The split of those, or of DATA, to validate on").instead_of("eval-fraction");
  run.add(kFixed, "--eval-fraction F", o.eval_fraction, "The fraction of DATA to hold out")
      .in(fraction()).instead_of("eval-data");
  run.add(kSameOnRanks, "--eval-every N", o.eval_every, "Steps between validations").in(count())
      .by_default("each epoch's end, and the run's");
  run.add(kSameOnRanks, "--save-every N", o.save_every, "Steps between checkpoints").in(count())
      .by_default("every 30 minutes");
  run.add(kFree, "--report-samples N", o.report_samples, "Rows that report.html quotes and answers")
      .in(from_to(0, 64)).by_default("0");
  run.add(kSameOnRanks, "--resume", o.resume, "Go on from the newest checkpoint, if there is one")
      .instead_of("overwrite");
  run.add(kFree, "--overwrite", o.overwrite, "Replace the run in DIR").instead_of("resume");
}

void add_publishing(RunSchema run, PublishOptions& o) {
  run.section("Publishing");
  run.add(kSameOnRanks, "--publish URL,...", names(o.urls),
          "Running servers to hand the adapter to");
  run.add(kFree, "--publish-name NAME", o.name, "The adapter's name in requests")
      .by_default("the output folder's");
  run.add(kSameOnRanks, "--publish-every N", o.every, "Steps between versions").in(count())
      .resolves_to(o.every.value_or(kDefaultPublishInterval));
  run.add(kFree, "--publish-timeout SECONDS", o.timeout, "The max wait for the last version")
      .in(from_to(0, 86400)).resolves_to(o.timeout.value_or(kDefaultPublishTimeout));
  add_fabric(run, o.fabric);
}

}  // namespace

void TrainCommand::declare(RunSchema run) {
  add_model(run, model, model_options);
  add_data_paths(run, options.data).required();
  run.add(kFree, "--output DIR", options.output, "The folder for the result and the checkpoints")
      .required();
  run.add(kFree, "--config FILE", config_file, "YAML with the flags' names as keys, or TRL's");
  run.add(kFree, "--profile", options.profile, "At the end, show where the time went")
      .not_in_python();
  add_max_length(run, options.data);
  add_method(run, options);
  add_steps(run, options);
  add_optimizer(run, options);
  add_memory(run, options);
  add_ranks(run, options.parallel, ranks);
  add_saving(run, options);
  add_publishing(run, options.publish);
  add_row_options(run, options.data);
  add_chat_options(run, options.chat);
  add_runtime_options(run, options.runtime);
}
// clang-format on

void TrainCommand::settle(Schema& schema) {
  options.publish.key = admin_key();
  if (options.eval_fraction > 0) schema.refuse_if_given("eval-split", "with @eval-fraction");
  // Without --eval-data, --eval-split names another split of DATA.
  if (!options.eval_split.empty() && options.eval_data.empty()) {
    for (const std::string& path : data_paths(options.data)) {
      if (can_have_splits(path)) paths(options.eval_data, options.more_eval_data).set(path);
    }
    if (!options.eval_data.empty() && options.data.split.empty()) options.data.split = "train";
  }
  if (options.optimizer == Optimizer::Sgd) {
    for (const char* name : {"betas", "eps"}) schema.refuse_if_given(name, "with @optimizer=sgd");
  }
  if (options.method == Method::Full) schema.refuse_if_given("dropout", "with @method=full");
  if (schema.given("no-limit-all-gathers")) {
    schema.refuse_if_given("limit-all-gathers", "with @no-limit-all-gathers");
  }
}

RunSettings run_settings(const TrainOptions& options) {
  TrainCommand command{options};
  Schema schema;
  command.declare(schema);
  RunSettings settings;
  for (const Option& entry : schema.options()) {
    if (!entry.is_recorded) continue;
    const std::string key = lower_case(entry.name);
    const Json& value = entry.recorded;
    if (entry.resume == kFixed) settings.fixed[key] = value;
    if (entry.resume == kFixed || entry.resume == kSameOnRanks) settings.shared[key] = value;
    if (entry.resume == kInput && !value.is_null() && value != false) settings.inputs[key] = value;
  }
  // Only whether there is one is fixed, since a copy of the adapter will do.
  if (!options.init_adapter.empty()) settings.inputs["init-adapter"] = options.init_adapter;
  // Only C++ can set it.
  settings.shared["keep-partial-output"] = options.parallel.keep_partial_output;
  return settings;
}

}  // namespace graft::config
