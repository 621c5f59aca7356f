#include "train/training_loop.h"

#include <cmath>

#include "base/hash.h"
#include "base/machine.h"
#include "infer/scoring.h"
#include "train/options.h"

namespace graft {
namespace {

// As transformers rounds a share of the steps.
std::int64_t share_of(double share, std::int64_t count) {
  constexpr double kMost = 1e15;
  return static_cast<std::int64_t>(std::min(std::ceil(share * static_cast<double>(count)), kMost));
}

// Each pass packs the weights anew. From these sizes on that is little beside the products, which
// in bf16 take half the time.
Index fastest_pass_tokens(DType compute) { return compute == DType::F32 ? 512 : 1024; }

LearningRate make_schedule(const TrainOptions& options, std::int64_t steps_per_epoch) {
  const std::int64_t steps =
      options.steps.value_or(share_of(options.epochs.value_or(1), steps_per_epoch));
  return {options.schedule, peak_learning_rate(options),
          share_of(options.warmup, options.warmup < 1 ? steps : 1), steps};
}

}  // namespace

RowList TrainingLoop::split_rows(const TrainOptions& options, const Dataset& data,
                                 const Dataset* eval_data, RowList& eval_rows) {
  RowList rows = all_rows(data);
  if (eval_data != nullptr) eval_rows = all_rows(*eval_data);
  if (options.eval_fraction > 0) {
    const std::int64_t count = share_of(options.eval_fraction, data.rows());
    if (count >= data.rows()) {
      fail_input("--eval-fraction {} leaves none of the {} rows to train on", options.eval_fraction,
                 data.rows());
    }
    eval_rows = hold_out(rows, count, options.seed);
  }
  return rows;
}

TrainingLoop::TrainingLoop(const TrainOptions& options, const Checkpoint& model,
                           const AdapterData* adapter, const Dataset& data,
                           const Dataset* eval_data, Backend& backend)
    : options_(options),
      model_(model),
      compute_(backend.compute_type()),
      data_(data),
      eval_data_(eval_data != nullptr ? *eval_data : data),
      order_(split_rows(options, data, eval_data, eval_rows_), options.batch_size, options.shuffle,
             options.seed),
      rate_(make_schedule(options, order_.steps_per_epoch())),
      weights_(Weights::load(model, adapter, backend)),
      parameters_(model, adapter, options.optimizer, weights_, backend),
      decoder_(model.spec(), weights_, backend) {
  batch_.dropout = static_cast<float>(options.dropout);
  batch_.whole_sequences = options.router_aux_loss > 0;
}

MemoryPlan TrainingLoop::plan(const std::optional<MemoryPlan>& earlier) {
  const RowSize all = total_size(data_, order_.rows());
  Index largest_row = 0;
  for (const std::int64_t row : order_.rows()) {
    largest_row = std::max(largest_row, data_.size(row).tokens);
  }
  const bool full = options_.method == Method::Full;
  // An adapter's starting values stay in memory, as the base does. Full tuning lets go of all
  // that is mapped.
  const Index stored_bytes =
      full ? model_.copied_bytes()
           : model_.weight_bytes() + storage_bytes(DType::F32, parameters_.count());
  const MemoryNeeds needs = {
      .limit = options_.memory_limit ? *options_.memory_limit : available_memory(),
      .fixed_bytes = stored_bytes + parameters_.memory_bytes(),
      .longest_sequence = all.longest_sequence,
      .longest_eval_sequence = total_size(eval_data_, eval_rows_).longest_sequence,
      .step_tokens = std::min(all.tokens, largest_row * options_.batch_size),
      .micro_tokens = options_.micro_tokens,
      .preferred_tokens = earlier ? earlier->micro_tokens
                                  : fastest_pass_tokens(compute_) * pass_size_factor(model_.spec()),
      .checkpointing = options_.checkpointing,
      .least_recomputed = earlier ? earlier->recomputed_blocks : 0,
      .full_tuning = full};
  pass_tokens_ = needs.step_tokens;
  return plan_memory(model_.spec(), decoder_, batch_, needs);
}

void TrainingLoop::start(const MemoryPlan& plan) {
  plan_ = plan;
  pass_tokens_ = std::min(pass_tokens_, plan.micro_tokens);
  parameters_.allocate();
  decoder_.reserve(plan.pass);
}

std::optional<StepMetrics> TrainingLoop::step(std::int64_t number,
                                              FunctionRef<bool(double)> go_on) {
  const std::span<const std::int64_t> rows = order_.rows_of_step(number - 1);
  const RowSize size = total_size(data_, rows);
  const BackwardSettings backward = {
      .loss_scale = 1 / static_cast<float>(size.targets),
      .recomputed_blocks = plan_.recomputed_blocks,
      .combine_gradient =
          options_.moe_combine_gradient.value_or(MoeCombineGradientStrategy::Serial),
      .balance_scale =
          static_cast<float>(options_.router_aux_loss / static_cast<double>(size.tokens))};
  const std::uint64_t dropout_key = derive_key(hash_text("dropout", options_.seed), number);
  double loss_sum = 0;
  double balance_sum = 0;
  double tokens_done = 0;
  bool abandoned = false;
  try {
    for_each_pass(data_, rows, pass_tokens_, dropout_key, batch_, [&] {
      if (tokens_done > 0 && !abandoned) {
        abandoned = !go_on(tokens_done / static_cast<double>(size.tokens));
      }
      if (abandoned) return;
      for (const float logprob : decoder_.train(batch_, backward)) loss_sum -= logprob;
      balance_sum += decoder_.balance_loss();
      tokens_done += static_cast<double>(batch_.size());
    });
  } catch (...) {
    parameters_.clear_gradient();
    throw;
  }
  if (abandoned) {
    parameters_.clear_gradient();
    return std::nullopt;
  }

  StepMetrics metrics = {.step = number,
                         .loss = loss_sum / static_cast<double>(size.targets),
                         .grad_norm = parameters_.gradient_norm(),
                         .learning_rate = rate_.after(number - 1),
                         .samples = std::ssize(rows),
                         .tokens = size.tokens,
                         .target_tokens = size.targets};
  if (options_.router_aux_loss > 0)
    metrics.aux_loss = balance_sum / static_cast<double>(size.tokens);
  if (!std::isfinite(metrics.loss + metrics.grad_norm)) {
    parameters_.clear_gradient();
    return metrics;
  }
  // PyTorch's clip_grad_norm_ adds this much to the norm.
  constexpr double kNormPadding = 1e-6;
  const double clipping =
      options_.clip > 0 ? std::min(options_.clip / (metrics.grad_norm + kNormPadding), 1.0) : 1;
  parameters_.update({.gradient_scale = static_cast<float>(clipping),
                      .learning_rate = metrics.learning_rate,
                      .weight_decay = options_.weight_decay,
                      .beta1 = options_.beta1,
                      .beta2 = options_.beta2,
                      .epsilon = options_.epsilon,
                      .step = number});
  return metrics;
}

double TrainingLoop::validation_loss(Reporter& reporter) {
  double done = 0;
  return score_rows(decoder_, eval_data_, eval_rows_, pass_tokens_, [&](auto /*logprobs*/) {
    reporter.progress("Validating", ++done, static_cast<double>(eval_rows_.size()), "");
  });
}

}  // namespace graft
