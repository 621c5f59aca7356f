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

// As transformers rounds a share of the steps.
std::int64_t fraction_of(double model_shard, std::int64_t count) {
  constexpr double kMost = 1e15;
  return static_cast<std::int64_t>(
      std::min(std::ceil(model_shard * static_cast<double>(count)), kMost));
}

LearningRate make_schedule(const TrainOptions& options, std::int64_t steps_per_epoch) {
  const std::int64_t steps =
      options.steps.value_or(fraction_of(options.epochs.value_or(1), steps_per_epoch));
  return {options.schedule, peak_learning_rate(options),
          fraction_of(options.warmup, options.warmup < 1 ? steps : 1), steps};
}

}  // namespace

RowList TrainingLoop::split_rows(const TrainOptions& options, const Dataset& data,
                                 const Dataset* eval_data, RowList& eval_rows) {
  RowList rows = all_rows(data);
  if (eval_data != nullptr) eval_rows = all_rows(*eval_data);
  if (options.eval_fraction > 0) {
    const std::int64_t count = fraction_of(options.eval_fraction, data.rows());
    if (count >= data.rows()) {
      fail_input("--eval-fraction {} leaves none of the {} rows to train on", options.eval_fraction,
                 data.rows());
    }
    eval_rows = hold_out(rows, count, options.seed);
  }
  return rows;
}

TrainingLoop::TrainingLoop(const TrainOptions& options, const TrainedTensors& tensors,
                           const Dataset& data, const Dataset* eval_data, World& world,
                           const Mesh& mesh, Memories memories)
    : options_(options),
      data_(data),
      eval_data_(eval_data != nullptr ? *eval_data : data),
      world_(world),
      mesh_(mesh),
      device_(memories.device),
      order_(split_rows(options, data, eval_data, eval_rows_), options.batch_size, options.shuffle,
             options.seed),
      rate_(make_schedule(options, order_.steps_per_epoch())),
      model_(options, tensors, mesh, memories) {}

std::optional<SharedPrefixes> TrainingLoop::share_prefixes(
    std::span<const std::int64_t> rows) const {
  if (!shares_prefixes_) return std::nullopt;
  // LongRoPE turns a long row's prefix by other angles.
  SharedPrefixes shared(data_, rows, model_.weights.model_shard().spec.long_rope.trained_length);
  return shared.longest() > 0 ? std::optional(std::move(shared)) : std::nullopt;
}

void TrainingLoop::note_sharing(Workload& workload) {
  constexpr std::int64_t kStepsSeen = 16;
  for (std::int64_t step = 0; step < std::min(kStepsSeen, order_.steps_per_epoch()); ++step) {
    if (const auto shared = share_prefixes(order_.rows_of_step(step))) {
      workload.shared_tokens = std::max(workload.shared_tokens, shared->longest());
      workload.distinct_tokens = std::max(workload.distinct_tokens, shared->distinct_tokens());
    }
  }
}

const MemoryPlan& TrainingLoop::plan(const std::optional<MemoryPlan>& earlier) {
  const RowSize all = total_size(data_, order_.rows());
  shares_prefixes_ = model_.shares_prefixes(all.longest_sequence);
  Index largest_row = 0;
  Index most_sequences = 1;
  for (const std::int64_t row : order_.rows()) {
    const RowSize size = data_.size(row);
    largest_row = std::max(largest_row, size.tokens);
    most_sequences = std::max(most_sequences, size.tokens / size.shortest_sequence);
  }
  const Index step_rows = ceil_div(options_.batch_size, mesh_.data.size);
  Workload workload = {.longest_sequence = all.longest_sequence,
                       .longest_eval_sequence = total_size(eval_data_, eval_rows_).longest_sequence,
                       .step_tokens = std::min(all.tokens, largest_row * step_rows),
                       .step_sequences = most_sequences * step_rows,
                       .shortest_sequence = all.shortest_sequence};
  note_sharing(workload);
  const Index host_share = available_memory() / world_.neighbours().ranks;
  Index limit = options_.memory_limit.value_or(host_share);
  if (device_.caps().has_own_memory) {
    limit = std::min(options_.memory_limit.value_or(std::numeric_limits<Index>::max()),
                     device_.free_memory());
  }
  const MemoryNeeds needs = model_.needs(workload, limit, earlier);
  world_.together([&] {
    if (needs.offloaded_bytes > host_share) {
      fail_input(
          "--offload-to-cpu needs {} of the host's memory for each rank, but has {}; use more "
          "machines, "
          "--quantize or --method lora",
          format_bytes_rounded_up(needs.offloaded_bytes), format_bytes(host_share));
    }
    plan_ = model_.planner().fitting(needs);
  });
  const MemoryPlan agreed = strictest(gather_values(world_.group(), plan_));
  plan_ = model_.planner().measure(needs, agreed.micro_batch_tokens, agreed.checkpointed_blocks);
  micro_batch_tokens_ = std::min(workload.step_tokens, plan_.micro_batch_tokens);
  return plan_;
}

std::size_t TrainingLoop::cut_passes(const Dataset& data, std::span<const std::int64_t> rows,
                                     Batch batch, std::uint64_t key, bool trains) {
  passes_ = 0;
  const RowList own = deal_rows(data, rows, mesh_.data.size, mesh_.data.rank);
  const auto keep = [&] {
    if (passes_ == batches_.size()) batches_.emplace_back();
    batches_[passes_++] = batch;
  };
  if (const auto shared = trains ? share_prefixes(own) : std::nullopt) {
    shared->for_each_micro_batch(micro_batch_tokens_, batch, keep);
  } else {
    for_each_micro_batch(data, own, micro_batch_tokens_, key, batch, keep);
  }
  return std::ranges::max(gather_values(mesh_.data, passes_));
}

void TrainingLoop::count(std::size_t pass, std::span<const float> logprobs, Tally& tally) const {
  for (std::size_t i = 0; i < logprobs.size(); ++i) {
    if (!model_.weights.model_shard().vocabulary.contains(batches_[pass].labels[i])) continue;
    tally.loss_sum -= logprobs[i];
    ++tally.samples;
  }
}

TrainingLoop::Tally TrainingLoop::run_passes(std::span<const std::int64_t> rows,
                                             std::int64_t number, FunctionRef<bool(double)> go_on) {
  const RowSize size = total_size(data_, rows);
  const BackwardSettings backward = {
      .loss_scale = 1 / static_cast<float>(size.targets),
      .checkpointed_blocks = plan_.checkpointed_blocks,
      .combine_gradient =
          options_.moe_combine_gradient.value_or(MoeCombineGradientStrategy::Serial),
      .balance_scale =
          static_cast<float>(options_.router_aux_loss / static_cast<double>(size.tokens)),
      .low_precision = LowPrecision::of(options_.runtime.precision)};
  const TransferTotals before = world_.totals();
  const Index gpu_bytes_before = mesh_.gpu_bytes();
  const std::size_t passes =
      cut_passes(data_, rows, model_.empty_batch(),
                 derive_key(hash_text("dropout", options_.seed), number), true);
  Tally tally;
  partial_output_.clear();
  const auto on_forward = [&](std::size_t pass, auto logprobs, const Decoder& decoder) {
    count(pass, logprobs, tally);
    if (mesh_.tensor.rank == 0) tally.balance_sum += decoder.balance_loss();
    std::ranges::copy(decoder.partial_output(), std::back_inserter(partial_output_));
    if (pass + 1 < passes && !tally.abandoned) {
      tally.abandoned = !go_on(static_cast<double>(pass + 1) / static_cast<double>(passes));
    }
    return !tally.abandoned;
  };
  model_.pipeline.train(std::span(batches_).first(passes_), passes, backward, world_.group(),
                        on_forward);
  tally.squared_norm = model_.parameters.squared_gradient_norm();
  tally.transfers = {
      world_.totals().received_bytes - before.received_bytes + mesh_.gpu_bytes() - gpu_bytes_before,
      world_.totals().wait_seconds - before.wait_seconds};
  return tally;
}

// A tensor shard takes in all the stages and all the rows.
void TrainingLoop::gather_shard_results(std::span<const Tally> tallies) {
  const std::size_t shards = mesh_.tensor.size;
  const std::span<const std::byte> own = std::as_bytes(std::span(partial_output_));
  const std::vector<std::byte> outputs =
      own.empty() ? std::vector<std::byte>()
                  : gather_bytes(mesh_.tensor, own, std::vector<Index>(shards, std::ssize(own)));
  shard_results_.clear();
  for (std::size_t shard = 0; shard < shards; ++shard) {
    Tally sum;
    for (std::size_t rank = shard; rank < tallies.size(); rank += shards) {
      sum.loss_sum += tallies[rank].loss_sum;
      sum.samples += tallies[rank].samples;
      sum.squared_norm += tallies[rank].squared_norm;
    }
    std::vector<float> output(partial_output_.size());
    std::ranges::copy(std::span(outputs).subspan(shard * own.size(), own.size()),
                      reinterpret_cast<std::byte*>(output.data()));
    const double loss = sum.loss_sum / std::max(static_cast<double>(sum.samples), 1.0);
    shard_results_.push_back({std::move(output), static_cast<float>(loss),
                              static_cast<float>(std::sqrt(sum.squared_norm)), sum.samples});
  }
}

std::optional<StepMetrics> TrainingLoop::find_gradient(std::int64_t number,
                                                       FunctionRef<bool(double)> go_on) {
  const std::span<const std::int64_t> rows = order_.rows_of_step(number - 1);
  std::vector<Tally> tallies;
  try {
    tallies = gather_values(world_.group(), run_passes(rows, number, go_on));
  } catch (...) {
    model_.parameters.clear_gradient();
    throw;
  }
  if (std::ranges::any_of(tallies, &Tally::abandoned)) {
    model_.parameters.clear_gradient();
    return std::nullopt;
  }
  gather_shard_results(tallies);
  const ShardStepResult whole = combine(shard_results_);
  const RowSize size = total_size(data_, rows);
  ensure(std::cmp_equal(whole.samples, size.targets), "each trained token to count once");
  StepMetrics metrics = {.step = number,
                         .loss = whole.loss,
                         .grad_norm = whole.grad_norm,
                         .learning_rate = rate_.after(number - 1),
                         .samples = std::ssize(rows),
                         .tokens = size.tokens,
                         .target_tokens = size.targets};
  for (const Tally& tally : tallies) {
    if (options_.router_aux_loss > 0) {
      metrics.aux_loss =
          metrics.aux_loss.value_or(0) + tally.balance_sum / static_cast<double>(size.tokens);
    }
    if (tallies.size() == 1) continue;
    metrics.received_bytes =
        std::max(metrics.received_bytes.value_or(0), tally.transfers.received_bytes);
    metrics.wait_seconds = std::max(metrics.wait_seconds.value_or(0), tally.transfers.wait_seconds);
  }
  return metrics;
}

void TrainingLoop::update(const StepMetrics& metrics) {
  if (!std::isfinite(metrics.loss + metrics.grad_norm)) return model_.parameters.clear_gradient();
  // PyTorch's clip_grad_norm_ adds this much to the norm.
  constexpr double kNormPadding = 1e-6;
  const double clipping =
      options_.clip > 0 ? std::min(options_.clip / (metrics.grad_norm + kNormPadding), 1.0) : 1;
  model_.parameters.update({.gradient_scale = static_cast<float>(clipping),
                            .learning_rate = metrics.learning_rate,
                            .weight_decay = options_.weight_decay,
                            .beta1 = options_.beta1,
                            .beta2 = options_.beta2,
                            .epsilon = options_.epsilon,
                            .step = metrics.step});
}

double TrainingLoop::validation_loss(Reporter& reporter) {
  // The passes of this many rows are in memory at once.
  const Index chunk = Index{256} * mesh_.data.size;
  const auto all = static_cast<double>(eval_rows_.size());
  Tally tally;
  for (Index first = 0; first < std::ssize(eval_rows_); first += chunk) {
    const Index rows = std::min(chunk, std::ssize(eval_rows_) - first);
    const std::size_t passes =
        cut_passes(eval_data_, std::span(eval_rows_).subspan(first, rows), {}, 0, false);
    const auto on_forward = [&](std::size_t pass, auto logprobs, const Decoder& /*decoder*/) {
      count(pass, logprobs, tally);
      const auto done = first + rows * static_cast<Index>(pass) / static_cast<Index>(passes);
      reporter.progress("Validating", static_cast<double>(done), all, "");
      return true;
    };
    model_.pipeline.score(std::span(batches_).first(passes_), passes, on_forward);
  }
  reporter.progress("Validating", all, all, "");
  double sum = 0;
  for (const double own : gather_values(world_.group(), tally.loss_sum)) sum += own;
  return sum / static_cast<double>(total_size(eval_data_, eval_rows_).targets);
}

}  // namespace graft
