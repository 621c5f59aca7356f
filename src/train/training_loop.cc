#include "train/training_loop.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/hash.h"
#include "base/units.h"
#include "platform/machine.h"
#include "train/options.h"

namespace graft {
namespace {

// As transformers rounds a fraction of the steps.
std::int64_t fraction_of(double fraction, std::int64_t count) {
  constexpr double kMaxCount = 1e15;
  return static_cast<std::int64_t>(
      std::min(std::ceil(fraction * static_cast<double>(count)), kMaxCount));
}

LearningRate make_schedule(const TrainOptions& options, std::int64_t steps_per_epoch) {
  const std::int64_t steps =
      options.steps.value_or(fraction_of(options.epochs.value_or(1), steps_per_epoch));
  return {options.schedule, peak_learning_rate(options),
          fraction_of(options.warmup, options.warmup < 1 ? steps : 1), steps};
}

RowList split_rows(const TrainOptions& options, const Dataset& data, const Dataset* eval_data,
                   RowList& eval_rows) {
  RowList rows = all_rows(data);
  if (eval_data != nullptr) eval_rows = all_rows(*eval_data);
  if (options.eval_fraction > 0) {
    const std::int64_t count = fraction_of(options.eval_fraction, data.rows());
    if (count >= data.rows()) {
      fail_input("@eval-fraction={} leaves none of the {} rows to train on", options.eval_fraction,
                 data.rows());
    }
    eval_rows = hold_out(rows, count, options.seed);
  }
  return rows;
}

// What one rank adds to a step's figures.
struct RankFigures {
  double balance_sum = 0;
  TransferTotals transfers;
};

}  // namespace

TrainingLoop::TrainingLoop(const TrainOptions& options, ModelRuntime& runtime, const Dataset& data,
                           const Dataset* eval_data, World& world)
    : options_(options),
      runtime_(runtime),
      data_(data),
      eval_data_(eval_data != nullptr ? *eval_data : data),
      world_(world),
      source_(std::make_unique<EpochSource>(data, split_rows(options, data, eval_data, eval_rows_),
                                            options.batch_size, options.shuffle, options.seed)),
      rate_(make_schedule(options, source_->steps_per_epoch())) {}

const MemoryPlan& TrainingLoop::plan(const std::optional<MemoryPlan>& earlier) {
  Workload workload = Workload::of(data_, source_->rows(),
                                   ceil_div(options_.batch_size, runtime_.mesh().data.size));
  workload.longest_eval_sequence = total_size(eval_data_, eval_rows_).longest_sequence;
  const ModelSpec& spec = runtime_.model().spec();
  const bool shares = may_share_prefixes(options_, spec, workload.longest_sequence);
  constexpr std::int64_t kStepsSeen = 16;
  for (std::int64_t step = 0; shares && step < std::min(kStepsSeen, steps_per_epoch()); ++step) {
    MicroBatcher whole_step(spec.long_rope.trained_length);
    whole_step.add(source_->batch(step), {}, 0, 1, 0);
    workload.note_sharing(whole_step);
  }

  const Index host_bytes = available_memory() / world_.neighbours().ranks;
  Index limit = options_.memory_limit.value_or(host_bytes);
  if (runtime_.backend().caps().has_own_memory) {
    limit = std::min(options_.memory_limit.value_or(std::numeric_limits<Index>::max()),
                     runtime_.backend().free_memory());
  }
  const MemoryNeeds needs = memory_needs(runtime_, options_, workload, limit, earlier);
  const MemoryPlanner planner = planner_for(runtime_, options_, runtime_.base().active());
  world_.together([&] {
    if (needs.offloaded_bytes > host_bytes) {
      fail_input(
          "@offload-to-cpu needs {} of the host's memory for each rank, but has {}; use more "
          "machines, @quantize or @method=lora",
          format_bytes_rounded_up(needs.offloaded_bytes), format_bytes(host_bytes));
    }
    memory_plan_ = planner.fitting(needs);
  });
  const MemoryPlan agreed = strictest(gather_values(world_.group(), memory_plan_));
  memory_plan_ = planner.measure(needs, agreed.micro_batch_tokens, agreed.checkpointed_blocks);
  step_plan_ = {.micro_batch_tokens = std::min(workload.step_tokens, agreed.micro_batch_tokens),
                .shares_prefixes = shares,
                .batch = empty_batch(options_, {}),
                .pass = {.checkpointed_blocks = agreed.checkpointed_blocks,
                         .combine_gradient = options_.moe_combine_gradient.value_or(
                             MoeCombineGradientStrategy::Serial),
                         .low_precision = LowPrecision::of(options_.runtime.precision),
                         .observer = options_.parallel.keep_partial_output ? &shards_ : nullptr}};
  return memory_plan_;
}

std::optional<StepMetrics> TrainingLoop::find_gradient(std::int64_t number,
                                                       ParameterGroup& parameters,
                                                       FunctionRef<bool(double)> go_on) try {
  const Task task{source_->batch(number - 1), runtime_.base().active(), &objective_};
  const RowSize size = total_size(data_, task.groups.rows);
  const auto tokens = static_cast<double>(size.tokens);
  step_plan_.key = derive_key(hash_text("dropout", options_.seed), number);
  step_plan_.pass.balance_scale = static_cast<float>(options_.router_aux_loss / tokens);

  const Mesh& mesh = runtime_.mesh();
  const auto received = [&] { return world_.totals().received_bytes + mesh.gpu_bytes(); };
  const TransferTotals before{received(), world_.totals().wait_seconds};
  RankFigures own;
  shards_.begin_step();
  const auto results =
      forward_backward(runtime_, {&task, 1}, step_plan_, [&](const MicroBatchDone& done) {
        shards_.count(done);
        if (mesh.tensor.rank == 0) own.balance_sum += done.decoder.balance_loss();
        return done.fraction == 1 || go_on(done.fraction);
      });
  if (!results) {
    parameters.clear_gradient();
    return std::nullopt;
  }
  own.transfers = {received() - before.received_bytes,
                   world_.totals().wait_seconds - before.wait_seconds};

  StepMetrics metrics = {.step = number,
                         .loss = static_cast<float>(results->front().loss),
                         .learning_rate = rate_.after(number - 1),
                         .samples = std::ssize(task.groups.rows),
                         .tokens = size.tokens,
                         .target_tokens = size.targets};
  for (const auto& [balance_sum, transfers] : gather_values(mesh.all, own)) {
    if (options_.router_aux_loss > 0)
      metrics.aux_loss = metrics.aux_loss.value_or(0) + balance_sum / tokens;
    if (mesh.all.alone()) continue;
    metrics.received_bytes = std::max(metrics.received_bytes.value_or(0), transfers.received_bytes);
    metrics.wait_seconds = std::max(metrics.wait_seconds.value_or(0), transfers.wait_seconds);
  }
  return metrics;
} catch (...) {
  parameters.clear_gradient();
  throw;
}

void TrainingLoop::update(ParameterGroup& parameters, StepMetrics& metrics) {
  const GradientNorms norms =
      optim_step(runtime_, parameters, optimizer_options(options_, metrics.learning_rate));
  metrics.grad_norm = norms.whole;
  shards_.end_step(norms);
}

double TrainingLoop::validation_loss(Reporter& reporter) {
  return score_rows(runtime_, runtime_.base().active(), Groups::of(eval_data_, eval_rows_),
                    {step_plan_.micro_batch_tokens}, "Validating", reporter,
                    [](auto /*logprobs*/) {});
}

}  // namespace graft
