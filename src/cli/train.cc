#include "base/error.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/common_flags.h"
#include "cli/signals.h"
#include "graft/trainer.h"

namespace graft::cli {
namespace {

constexpr std::string_view kTask = "Training";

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
  flags.add("--eval-data FILE", options.eval_data, "Rows to validate on")
      .instead_of("--eval-fraction");
  flags.add("--eval-fraction F", options.eval_fraction, "Or hold out this share of DATA")
      .instead_of("--eval-data");
  flags.add("--eval-every N", options.eval_every, "Steps between validations (an epoch)");
  flags.add("--save-every N", options.save_every, "Steps between saves (30 minutes)");
  flags.add("--resume", options.resume, "Go on from the newest save in DIR, if there is one")
      .instead_of("--overwrite");
  flags.add("--overwrite", options.overwrite, "Replace the run in DIR").instead_of("--resume");
}

/// The figures of the steps that this process has taken.
class Tally {
 public:
  void add(const StepMetrics& step) {
    last_ = step;
    tokens_ += step.tokens;
    seconds_ += step.seconds;
  }

  std::string status(std::int64_t steps) const {
    if (tokens_ == 0) return "in the first step";
    return fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens/s", last_.step, steps, last_.loss,
                       static_cast<double>(tokens_) / seconds_);
  }

  std::string summary() const {
    return fmt::format(
        "Trained to step {}: {} tokens in {}, last loss {:.4f}{}.", last_.step, tokens_,
        format_duration(seconds_), last_.loss,
        last_.eval_loss ? fmt::format(", validation loss {:.4f}", *last_.eval_loss) : "");
  }

 private:
  StepMetrics last_;
  std::int64_t tokens_ = 0;
  double seconds_ = 0;
};

[[noreturn]] void stop(Trainer& trainer, const TrainOptions& options) {
  const std::string go_on = fmt::format("To go on, repeat the command with --resume{}.",
                                        options.overwrite ? " in place of --overwrite" : "");
  if (trainer.steps_done() == 0) throw Stopped("Stopped in the first step. " + go_on);
  trainer.save();
  throw Stopped(fmt::format("Stopped and saved at step {} of {}. {}", trainer.steps_done(),
                            trainer.total_steps(), go_on));
}

Tally take_steps(Trainer& trainer, const TrainOptions& options, SignalWatcher& signals,
                 Console& console) {
  const std::int64_t steps = trainer.total_steps();
  Tally tally;
  console.follow(kTask, static_cast<double>(trainer.steps_done()));
  signals.defer_stops();
  while (true) {
    const std::optional<StepMetrics> taken = trainer.step([&](double share) {
      console.progress(kTask, static_cast<double>(trainer.steps_done()) + share,
                       static_cast<double>(steps), tally.status(steps));
      return !signals.stop_requested();
    });
    if (!taken) stop(trainer, options);
    const StepMetrics& step = *taken;
    tally.add(step);
    if (step.eval_loss) {
      console.notice(fmt::format("Step {}: validation loss {:.4f}", step.step, *step.eval_loss));
    }
    console.progress(kTask, static_cast<double>(step.step), static_cast<double>(steps),
                     tally.status(steps));
    if (trainer.finished()) return tally;

    if (signals.stop_requested()) stop(trainer, options);
    if (signals.take_save_request()) {
      trainer.save();
      console.notice(fmt::format("Saved at step {}.", step.step));
    }
  }
}

}  // namespace

void run_train(Flags& flags, Console& console) {
  std::string model;
  TrainOptions options;
  add_model_argument(flags, model);
  add_data_argument(flags, options.data);
  flags.add("--output DIR", options.output, "The folder for the result, saves and metrics")
      .also("-o")
      .required();
  flags.add_config();
  add_method_flags(flags, options);
  add_length_flags(flags, options);
  add_optimizer_flags(flags, options);
  add_expert_flags(flags, options);
  add_memory_flags(flags, options);
  add_saving_flags(flags, options);
  add_row_flags(flags, options.data);
  add_max_length_flag(flags, options.data);
  add_chat_flags(flags, options.chat);
  add_runtime_flags(flags, options.runtime);
  flags.parse();
  if (options.optimizer == Optimizer::Sgd) {
    for (const char* name : {"--betas", "--eps"})
      flags.refuse_if_given(name, "with --optimizer sgd");
  }
  if (options.method == Method::Full) flags.refuse_if_given("--dropout", "with --method full");

  SignalWatcher signals([&console] {
    console.notice("Finishing this pass, then saving. A second signal stops at once.");
  });
  Trainer trainer(Model::open(model, console), options, console);
  const std::string summary = trainer.finished()
                                  ? "The run had already finished."
                                  : take_steps(trainer, options, signals, console).summary();
  console.print_text(fmt::format("{}\nThe {} is in {}\n", summary,
                                 options.method == Method::Full ? "model" : "adapter",
                                 options.output.string()));
}

}  // namespace graft::cli
