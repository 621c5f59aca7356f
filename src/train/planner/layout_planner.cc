#include "train/planner/layout_planner.h"

#include "train/optim/optimizer.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "parallel/layout_choice.h"

namespace graft {
namespace {

// The operations that a rank does in the time that a byte takes to reach it, as with 400 TFLOP/s,
// 200 GB/s within a node and 25 GB/s between nodes.
constexpr double kWorkPerNearByte = 2'000;
constexpr double kWorkPerFarByte = 16'000;

struct PlannedRank {
  PlannedRank(const TrainOptions& options, const TrainedTensors& tensors, const RankLayout& layout,
              int rank, const Devices& devices)
      : runtime(devices, Mesh(layout, {rank, layout.ranks}), tensors.model(),
                tensors.adapter() != nullptr ? std::optional(*tensors.adapter()) : std::nullopt,
                {true, quantized_type(options.runtime.quantize), options.parallel}),
        planner(planner_for(runtime, options, runtime.base().active())) {}

  ModelRuntime runtime;
  MemoryPlanner planner;
  MemoryNeeds needs;
};

// The decoder has just rehearsed a whole micro-batch, and a step is `per_step` of those.
void add_traffic(ModelRuntime& runtime, double per_step, LayoutPlan& plan) {
  const Traffic pass = runtime.decoder().traffic();
  const auto in_step = [&](Index bytes) {
    return static_cast<Index>(static_cast<double>(bytes) * per_step);
  };
  Traffic step{in_step(pass.tensor), in_step(pass.experts), in_step(pass.stages)};
  runtime.base().on_rank().count_traffic(plan.passes, step);
  auto& max = plan.traffic;
  max = {std::max(max.shards, step.shards), std::max(max.replicas, step.replicas),
         std::max(max.tensor, step.tensor), std::max(max.experts, step.experts),
         std::max(max.stages, step.stages)};
}

}  // namespace

LayoutPlan LayoutPlanner::plan(const ParallelOptions& parallel) const {
  const RankLayout layout =
      choose_layout(parallel, tensors_.model().spec(), setting_.ranks, setting_.ranks_per_node);
  TrainOptions options = options_;
  options.parallel = parallel;
  const Index rows = ceil_div(options.batch_size, layout.data());
  const Workload workload{.longest_sequence = setting_.row_tokens,
                          .step_tokens = rows * setting_.row_tokens,
                          .step_sequences = rows,
                          .shortest_sequence = setting_.row_tokens};
  std::deque<PlannedRank> ranks;
  std::vector<MemoryPlan> wishes;
  // In each stage, the first rank has the largest part of every split.
  for (int rank = 0; rank < layout.ranks; rank += layout.ranks / layout.stages) {
    PlannedRank& planned = ranks.emplace_back(options, tensors_, layout, rank, devices_);
    planned.needs = memory_needs(planned.runtime, options, workload, setting_.device_memory, {});
    wishes.push_back(planned.planner.best(planned.needs));
  }
  const MemoryPlan agreed = strictest(wishes);
  const Index micro_batch_tokens =
      std::clamp(agreed.micro_batch_tokens, setting_.row_tokens, workload.step_tokens);
  LayoutPlan plan{.parallel = parallel,
                  .data_parallel = layout.data(),
                  .micro_tokens = micro_batch_tokens,
                  .recomputed_blocks = agreed.checkpointed_blocks,
                  .passes = ceil_div(rows, micro_batch_tokens / setting_.row_tokens)};
  if (parallel.shard == Sharding::Hybrid) plan.parallel.shard_group = layout.shards;
  for (PlannedRank& rank : ranks) {
    const RankWeights& weights = rank.runtime.base().on_rank();
    const MemoryPlan own =
        rank.planner.measure(rank.needs, agreed.micro_batch_tokens, agreed.checkpointed_blocks);
    add_traffic(rank.runtime,
                static_cast<double>(workload.step_tokens) / static_cast<double>(micro_batch_tokens),
                plan);
    if (own.total_bytes <= plan.peak) continue;
    plan.peak = own.total_bytes;
    plan.at_rest = weights.memory().at_rest + state_bytes(options.optimizer, weights.length());
    plan.in_transit = weights.memory().in_transit;
    plan.activations = rank.runtime.pipeline().in_flight() * own.pass.total();
  }
  plan.fits = plan.peak <= setting_.device_memory;
  plan.cost = cost_of(plan, layout);
  return plan;
}

double LayoutPlanner::cost_of(const LayoutPlan& plan, const RankLayout& layout) const {
  const Architecture& model = tensors_.model().architecture();
  const auto real = [](Index count) { return static_cast<double>(count); };
  // Each weight is in two matmuls of a multiply and an add, or three if it trains.
  const double matmuls = tensors_.adapter() != nullptr ? 2 : 3;
  const double work = 2 * matmuls *
                      real(active_weights(model, false) + active_weights(model, true)) *
                      real(options_.batch_size * setting_.row_tokens) / layout.ranks;
  const Index rows = ceil_div(options_.batch_size, layout.data());
  const double unevenness = real(rows * layout.data()) / real(options_.batch_size);
  const double checkpointed = std::min(
      real(Index{plan.recomputed_blocks} * layout.stages) / real(std::ssize(model.spec.blocks)),
      1.0);
  const double arithmetic = unevenness * (1 + checkpointed / matmuls);

  const auto time_of = [&](Index bytes, int span) {
    return real(bytes) * (span <= setting_.ranks_per_node ? kWorkPerNearByte : kWorkPerFarByte) /
           work;
  };
  const double in_turn = time_of(plan.traffic.tensor, layout.tensor) +
                         time_of(plan.traffic.experts, layout.tensor * layout.experts) +
                         time_of(plan.traffic.stages, layout.ranks);
  const double beside = time_of(plan.traffic.shards, layout.tensor * layout.shards) +
                        time_of(plan.traffic.replicas, layout.tensor * layout.data());
  // What runs beside the arithmetic is never hidden whole.
  constexpr double kExposed = 0.1;
  const double filling = 1 + real(layout.stages - 1) / real(plan.passes);
  return (std::max(arithmetic, beside) + kExposed * beside + in_turn) * filling;
}

// Powers of two, and the whole. A tensor group stays within a node.
std::vector<ParallelOptions> LayoutPlanner::candidates() const {
  const auto sizes = [](int ranks, int max) {
    std::set<int> all;
    for (int size = 1; ranks % size == 0 && size <= max; size *= 2) all.insert(size);
    if (ranks <= max) all.insert(ranks);
    return all;
  };
  const ModelSpec& spec = tensors_.model().spec();
  constexpr int kMaxStages = 16;
  std::vector<ParallelOptions> all;
  ParallelOptions next{.memory = options_.parallel.memory};
  for (const int tensor : sizes(setting_.ranks, setting_.ranks_per_node)) {
    if (!obstacle_to_tensor_split(spec, tensor).empty()) continue;
    const int max_stages = std::min(kMaxStages, static_cast<int>(spec.blocks.size()));
    for (const int stages : sizes(setting_.ranks / tensor, max_stages)) {
      const int data = setting_.ranks / tensor / stages;
      const int on_node = std::gcd(data, std::max(setting_.ranks_per_node / tensor, 1));
      const int max = std::gcd(data, kMaxExpertRanks);
      next.tensor_parallel = tensor;
      next.pipeline_parallel = stages;
      for (const int experts :
           has_experts(spec) ? std::set{1, std::gcd(on_node, max), max} : std::set{1}) {
        next.expert_parallel = experts;
        for (const int shards : std::set{1, on_node, data}) {
          if (shards % experts != 0 && experts % shards != 0) continue;
          next.shard = shards == data ? Sharding::Full : Sharding::None;
          next.shard_group.reset();
          if (shards > 1 && shards < data) {
            next.shard = Sharding::Hybrid;
            next.shard_group = shards;
          }
          all.push_back(next);
        }
      }
    }
  }
  return all;
}

std::optional<LayoutPlan> LayoutPlanner::suggest() const {
  std::optional<LayoutPlan> best;
  for (const ParallelOptions& candidate : candidates()) {
    const LayoutPlan next = plan(candidate);
    if (next.fits && (!best || next.cost < best->cost)) best = next;
  }
  return best;
}

}  // namespace graft
