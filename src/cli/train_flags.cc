#include "cli/train_flags.h"

#include "base/units.h"
#include "cli/common_flags.h"
#include "data/sources.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

std::string& next_eval_path(TrainOptions& options) {
  return options.eval_data.empty() ? options.eval_data : options.more_eval_data.emplace_back();
}

void add_method_flags(Flags& flags, TrainOptions& options) {
  flags.section("What is trained");
  flags.add_choice("--method", options.method, {{"lora", Method::Lora}, {"full", Method::Full}},
                   "An adapter, or every weight (lora)");
  flags.add("--rank N", options.rank, "The adapter's rank (16)");
  flags.add("--alpha A", options.alpha, "Its scale is alpha / rank (twice the rank)");
  flags.add("--rslora", options.rslora, "Scale by alpha / sqrt(rank) instead");
  flags.add("--dropout P", options.dropout, "Dropout on the adapter's input (0)");
  flags.add("--targets NAME,...", options.targets,
            "Modules to adapt, experts, router or all-linear (all-linear)");
  flags.add("--init-adapter DIR", options.init_adapter,
            "Start from this adapter, with its rank, scale and targets");
}

void add_length_flags(Flags& flags, TrainOptions& options) {
  flags.section("Steps");
  flags.add("--batch-size N", options.batch_size, "Rows per step (16)");
  flags.add("--epochs E", options.epochs, "Passes over the data (1)").instead_of("--steps");
  flags.add("--steps N", options.steps, "Steps, over as many epochs as they need")
      .instead_of("--epochs");
  flags.add("--seed S", options.seed, "The seed of the order, first weights and dropout (0)");
  const auto keep_order = [&options](std::string_view text) {
    bool in_order = false;
    read_value(text, in_order);
    options.shuffle = !in_order;
  };
  flags.add_action("--no-shuffle", keep_order, "Take the rows in file order");
  const auto keep_apart = [&options](std::string_view text) {
    bool apart = false;
    read_value(text, apart);
    options.share_prefixes = !apart;
  };
  flags.add_action("--no-share-prefixes", keep_apart, "Compute each row whole, however it begins");
}

void add_optimizer_flags(Flags& flags, TrainOptions& options) {
  flags.section("Optimizer");
  flags.add_choice("--optimizer", options.optimizer,
                   {{"adamw", Optimizer::AdamW}, {"sgd", Optimizer::Sgd}},
                   "The update rule (adamw)");
  flags.add("--lr RATE", options.learning_rate, "The peak learning rate (2e-4; 2e-5 for full)");
  const auto set_betas = [&options](std::string_view text) {
    std::vector<std::string> betas;
    read_value(text, betas);
    if (betas.size() != 2) refuse_value(text, "two numbers such as 0.9,0.999");
    read_value(betas[0], options.beta1);
    read_value(betas[1], options.beta2);
  };
  flags.add_action("--betas B1,B2", set_betas, "AdamW's decay rates (0.9,0.999)");
  flags.add("--eps E", options.epsilon, "AdamW's epsilon (1e-8)");
  flags.add_choice("--schedule", options.schedule,
                   {{"cosine", Schedule::Cosine},
                    {"linear", Schedule::Linear},
                    {"constant", Schedule::Constant}},
                   "The rate after the warm-up (cosine)");
  flags.add("--warmup W", options.warmup, "Steps or, below 1, a share of them (0.03)");
  flags.add("--weight-decay D", options.weight_decay, "Decay of all but biases and norms (0)");
  flags.add("--clip NORM", options.clip, "The largest gradient norm; 0 for no limit (1)");
}

void add_expert_flags(Flags& flags, TrainOptions& options) {
  flags.section("Mixtures of experts");
  flags.add("--router-aux-loss C", options.router_aux_loss,
            "The factor on the load-balancing loss (0)");
  flags.add_choice("--moe-combine-gradient", options.moe_combine_gradient,
                   {{"serial", MoeCombineGradientStrategy::Serial},
                    {"plane", MoeCombineGradientStrategy::Plane}},
                   "The order of the sums in the routing weights' gradient (serial)");
}

void add_memory_flags(Flags& flags, TrainOptions& options) {
  flags.section("Memory");
  flags.add_action(
      "--memory-limit SIZE",
      [&options](std::string_view text) { options.memory_limit = parse_bytes(text); },
      "Such as 8GB (what the machine has free)");
  const auto set_micro_tokens = [&options](std::string_view text) {
    options.micro_tokens.reset();
    if (text != "auto") read_value(text, options.micro_tokens);
  };
  flags.add_action("--micro-tokens N", set_micro_tokens, "The most tokens in one pass (auto)");
  flags.add_choice(
      "--checkpointing", options.checkpointing,
      {{"auto", Checkpointing::Auto}, {"on", Checkpointing::On}, {"off", Checkpointing::Off}},
      "Compute activations again to save memory (auto)");
}

void add_saving_flags(Flags& flags, TrainOptions& options) {
  flags.section("Validation and saving");
  const auto add_eval_data = [&options](std::string_view text) {
    read_value(text, next_eval_path(options));
  };
  flags.add_action("--eval-data DATA", add_eval_data, "Rows to validate on")
      .path_list()
      .instead_of("--eval-fraction");
  flags
      .add("--eval-split NAME", options.eval_split,
           "The split of those, or of DATA, to validate on")
      .instead_of("--eval-fraction");
  flags.add("--eval-fraction F", options.eval_fraction, "Or hold out this share of DATA")
      .instead_of("--eval-data");
  flags.add("--eval-every N", options.eval_every, "Steps between validations (an epoch)");
  flags.add("--save-every N", options.save_every, "Steps between saves (30 minutes)");
  flags.add("--report-samples N", options.report_samples,
            "Rows that report.html quotes and answers (0)");
  flags.add("--resume", options.resume, "Go on from the newest save in DIR, if there is one")
      .instead_of("--overwrite");
  flags.add("--overwrite", options.overwrite, "Replace the run in DIR").instead_of("--resume");
}

void add_publishing_flags(Flags& flags, PublishOptions& options) {
  flags.section("Publishing");
  options.key = admin_key();
  add_list_flag(flags, "--publish URL,...", options.urls,
                "Running servers to hand the adapter to; may be repeated");
  flags.add("--publish-name NAME", options.name, "Its name in requests (the output folder's)");
  flags.add("--publish-every N", options.every, "Steps between versions (10)");
  flags.add("--publish-timeout SECONDS", options.timeout,
            "How long to wait for the last one to be confirmed (30)");
  add_fabric_flag(flags, options.fabric);
}

void add_rank_flags(Flags& flags, ParallelOptions& options, std::optional<int>& ranks) {
  flags.section("Many ranks");
  flags.add("--ranks N", ranks, "The number of ranks; under mpirun or srun, theirs");
  flags.add_choice("--shard", options.shard,
                   {{"full", Sharding::Full},
                    {"grad-op", Sharding::GradOp},
                    {"none", Sharding::None},
                    {"hybrid", Sharding::Hybrid}},
                   "What ranks that take different rows keep (full)");
  flags.add("--shard-group N", options.shard_group, "Ranks in a hybrid group (a machine's)");
  flags.add("--tensor-parallel N", options.tensor_parallel, "Ranks that split each layer (1)");
  flags.add("--expert-parallel N", options.expert_parallel, "Ranks that split the experts (1)");
  flags.add("--pipeline-parallel N", options.pipeline_parallel, "Stages that split the blocks (1)");
  MemoryConfig& memory = options.memory;
  flags.add("--limit-all-gathers", memory.limit_all_gathers, "Gather two blocks at most (on)")
      .instead_of("--no-limit-all-gathers");
  const auto lift_limit = [&memory](std::string_view text) {
    read_value(text, memory.limit_all_gathers);
    memory.limit_all_gathers = !memory.limit_all_gathers;
  };
  flags.add_action("--no-limit-all-gathers", lift_limit, "Gather all blocks as a pass starts")
      .instead_of("--limit-all-gathers");
  flags.add("--use-orig-params", memory.use_orig_params, "Shard each tensor by its rows");
  flags.add("--offload-to-cpu", memory.offload_to_cpu, "Keep the shards off the device");
  flags.add("--rank-timeout SECONDS", options.rank_timeout,
            "End the job when a rank is silent this long (60)");
}

// Without --eval-data, --eval-split names another split of DATA.
void validate_on_split_of_data(TrainOptions& options) {
  for (const std::string& path : data_paths(options.data)) {
    if (can_have_splits(path)) next_eval_path(options) = path;
  }
  if (!options.eval_data.empty() && options.data.split.empty()) options.data.split = "train";
}

}  // namespace

void TrainFlags::add_files(Flags& flags, std::string& model) {
  add_model_argument(flags, model);
  add_data_argument(flags, options.data);
  flags.add("--output DIR", options.output, "The folder for the result, saves and metrics")
      .also("-o")
      .required();
}

void TrainFlags::add(Flags& flags) {
  flags.add_config();
  add_method_flags(flags, options);
  add_other_base_flag(flags, model_options);
  add_length_flags(flags, options);
  add_optimizer_flags(flags, options);
  add_expert_flags(flags, options);
  add_memory_flags(flags, options);
  add_rank_flags(flags, options.parallel, ranks);
  add_saving_flags(flags, options);
  add_publishing_flags(flags, options.publish);
  add_row_flags(flags, options.data);
  add_max_length_flag(flags, options.data);
  add_chat_flags(flags, options.chat);
  add_runtime_flags(flags, options.runtime);
}

void TrainFlags::settle(const Flags& flags) {
  if (options.eval_fraction > 0) flags.refuse_if_given("--eval-split", "with --eval-fraction");
  if (!options.eval_split.empty() && options.eval_data.empty()) validate_on_split_of_data(options);
  if (options.optimizer == Optimizer::Sgd) {
    for (const char* name : {"--betas", "--eps"})
      flags.refuse_if_given(name, "with --optimizer sgd");
  }
  if (options.method == Method::Full) flags.refuse_if_given("--dropout", "with --method full");
  if (flags.given("--no-limit-all-gathers")) {
    flags.refuse_if_given("--limit-all-gathers", "with --no-limit-all-gathers");
  }
  if (options.parallel.rank_timeout < 2) fail_input("--rank-timeout must be 2 seconds or more");
  if (ranks && *ranks < 1) fail_input("--ranks must be 1 or more");
}

}  // namespace graft::cli
