#include "train/verbs.h"

#include <algorithm>
#include <cmath>

#include "platform/error.h"

namespace graft {
namespace {

// The micro-batches of some tasks, and a log-probability and its gradient for each trained token.
class Step {
 public:
  Step(ModelRuntime& runtime, std::span<const Task> tasks, const StepPlan& plan)
      : runtime_(runtime), tasks_(tasks), settings_(plan.pass) {
    const MicroBatcher batcher = batch_tasks(runtime, tasks, plan);
    cut_ = batcher.cut(plan.micro_batch_tokens, plan.batch);
    count_ = std::ranges::max(gather_values(runtime.mesh().data, cut_.batches.size()));
    logprobs_.resize(batcher.target_count());
    settings_.weights = tasks.front().adapter.weights;
  }

  void score(FunctionRef<void(const MicroBatchDone&)> on_done) {
    PassSettings unobserved = settings_;
    unobserved.observer = nullptr;
    runtime_.pipeline().score(cut_.batches, count_, unobserved,
                              [&](std::size_t index, auto logprobs, const Decoder& decoder) {
                                on_done(keep(index, logprobs, decoder));
                                return true;
                              });
    gather();
  }

  bool train(FunctionRef<bool(const MicroBatchDone&)> go_on) {
    const auto is_linear = [](const Task& task) { return task.objective->is_linear(); };
    const bool linear = std::ranges::all_of(tasks_, is_linear);
    // Then the one forward pass can wait for its gradient.
    const bool waits = !linear && count_ == 1 && runtime_.mesh().all.alone();
    if (!linear && !waits) score([](const MicroBatchDone& /*done*/) {});
    if (!waits) apply_objectives();
    if (!linear && !waits) std::ranges::fill(logprobs_, 0);

    std::vector<float> own;
    const auto gradient_of = [&](std::size_t index, Decoder& decoder) {
      if (waits) {
        keep(index, decoder.results(), decoder);
        apply_objectives();
      }
      own.clear();
      for (const Index target : cut_.targets[index]) own.push_back(gradient_[target]);
      return std::span<const float>(own);
    };
    bool abandoned = false;
    runtime_.pipeline().train(cut_.batches, count_, settings_, runtime_.mesh().all, gradient_of,
                              [&](std::size_t index, auto logprobs, const Decoder& decoder) {
                                abandoned = abandoned || !go_on(keep(index, logprobs, decoder));
                                return !abandoned;
                              });
    if (std::ranges::max(gather_values(runtime_.mesh().all, int{abandoned})) != 0) return false;
    has_trained_ = true;
    if (!linear) return true;
    gather();
    apply_objectives();
    return true;
  }

  RowValues logprobs_of(const Task& task, Index first) const {
    RowValues rows;
    for (const Index count : task.groups.targets) {
      rows.emplace_back(logprobs_.begin() + first, logprobs_.begin() + first + count);
      first += count;
    }
    return rows;
  }

  std::vector<LossResult> results;

 private:
  MicroBatchDone keep(std::size_t index, std::span<const float> logprobs, const Decoder& decoder) {
    for (std::size_t i = 0; i < logprobs.size() && runtime_.mesh().tensor.rank == 0; ++i) {
      logprobs_[cut_.targets[index][i]] = logprobs[i];
    }
    return {static_cast<double>(index + 1) / static_cast<double>(count_), cut_.batches[index],
            logprobs, decoder};
  }

  // One rank has each value and the others have zero, so the sum is exact.
  void gather() {
    const RankGroup& all = runtime_.mesh().all;
    if (!all.alone()) all.comm->wait(all.comm->all_reduce(logprobs_));
  }

  void apply_objectives() try {
    results.clear();
    gradient_.clear();
    for (const Task& task : tasks_) {
      RowValues logprobs = logprobs_of(task, std::ssize(gradient_));
      RowValues gradient;
      for (const Index count : task.groups.targets) gradient.emplace_back(count);
      const double loss = task.objective->loss(logprobs, gradient);
      if (!std::ranges::equal(gradient, logprobs, {}, &std::vector<float>::size,
                              &std::vector<float>::size)) {
        fail_input("the loss's gradient must have the shape of the log-probabilities");
      }
      for (const std::vector<float>& row : gradient)
        gradient_.insert(gradient_.end(), row.begin(), row.end());
      results.push_back({loss, std::move(logprobs)});
    }
    if (!std::ranges::all_of(gradient_, [](float value) { return std::isfinite(value); })) {
      fail_input("the loss's gradient is not finite");
    }
  } catch (...) {
    if (has_trained_) throw;
    throw ObjectiveFailed{std::current_exception()};
  }

  ModelRuntime& runtime_;
  std::span<const Task> tasks_;
  PassSettings settings_;
  MicroBatcher::Cut cut_;
  /// The most micro-batches that any rank has.
  std::size_t count_ = 0;
  bool has_trained_ = false;
  std::vector<float> logprobs_;
  std::vector<float> gradient_;
};

}  // namespace

MicroBatcher batch_tasks(const ModelRuntime& runtime, std::span<const Task> tasks,
                         const StepPlan& plan) {
  // LongRoPE rotates a long row's prefix by other angles.
  const Index divide = runtime.model().spec().long_rope.trained_length;
  MicroBatcher batcher(plan.shares_prefixes ? std::optional(divide) : std::nullopt);
  const RankGroup& data = runtime.mesh().data;
  for (const Task& task : tasks)
    batcher.add(task.groups, task.adapter.loras, plan.key, data.size, data.rank);
  return batcher;
}

double score_rows(ModelRuntime& runtime, const ActiveAdapter& adapter, const Groups& groups,
                  const StepPlan& plan, std::string_view task_name, Reporter& reporter,
                  FunctionRef<void(std::span<const float>)> on_group) {
  const Index rows_at_once = std::max(256, 16 * runtime.mesh().data.size);
  const auto all = static_cast<double>(groups.rows.size());
  auto row = groups.rows.begin();
  double sum = 0;
  for (auto group = groups.targets.begin(); group != groups.targets.end();) {
    const auto before = static_cast<double>(row - groups.rows.begin());
    Task task{{groups.data}, adapter};
    RowList& rows = task.groups.rows;
    for (; group != groups.targets.end() && std::ssize(rows) < rows_at_once; ++group) {
      for (Index left = *group; left > 0; left -= groups.data->size(*row++).targets)
        rows.push_back(*row);
      task.groups.targets.push_back(*group);
    }
    Step step(runtime, {&task, 1}, plan);
    step.score([&](const MicroBatchDone& done) {
      const double scored = before + done.fraction * static_cast<double>(rows.size());
      if (scored < all) reporter.progress(task_name, scored, all, "");
    });
    for (const std::vector<float>& logprobs : step.logprobs_of(task, 0)) {
      for (const float logprob : logprobs) sum -= logprob;
      on_group(logprobs);
    }
  }
  reporter.progress(task_name, all, all, "");
  return sum / static_cast<double>(total_size(*groups.data, groups.rows).targets);
}

std::optional<std::vector<LossResult>> forward_backward(
    ModelRuntime& runtime, std::span<const Task> tasks, const StepPlan& plan,
    FunctionRef<bool(const MicroBatchDone&)> go_on) {
  Step step(runtime, tasks, plan);
  return step.train(go_on) ? std::optional(std::move(step.results)) : std::nullopt;
}

GradientNorms optim_step(const ModelRuntime& runtime, ParameterGroup& parameters,
                         const OptimizerOptions& options) {
  const Mesh& mesh = runtime.mesh();
  const std::vector<double> squares = gather_values(mesh.all, parameters.squared_gradient_norm());
  // A tensor shard takes in all the stages and all the rows.
  GradientNorms norms;
  double whole = 0;
  for (int shard = 0; shard < mesh.tensor.size; ++shard) {
    double sum = 0;
    for (int rank = shard; rank < mesh.all.size; rank += mesh.tensor.size) sum += squares[rank];
    const float norm = norms.of_shards.emplace_back(static_cast<float>(std::sqrt(sum)));
    whole += double{norm} * norm;
  }
  norms.whole = static_cast<float>(std::sqrt(whole));
  if (std::isfinite(norms.whole)) {
    parameters.update(options, norms.whole);
  } else {
    parameters.clear_gradient();
  }
  return norms;
}

}  // namespace graft
