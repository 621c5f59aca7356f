#include "train/planner/workload.h"

#include <algorithm>

#include "train/optim/optimizer.h"

namespace graft {
namespace {

Index preferred_tokens(const ModelRuntime& runtime, const Workload& workload) {
  const Memories memories = runtime.memories();
  const RankLayout& layout = runtime.mesh().layout;
  Index tokens = memories.device.caps().micro_batch_tokens;
  tokens *= micro_batch_size_factor(runtime.model().spec());
  // Each micro-batch gathers the weights anew.
  constexpr Index kShardedFactor = 4;
  if (layout.shards > 1 || memories.offloads()) tokens *= kShardedFactor;
  // Each micro-batch also computes a shared prefix anew. Later steps may be a little larger than
  // those seen.
  const auto prefix_times = [&](Index factor) {
    return std::min(factor * workload.shared_tokens, workload.distinct_tokens * 9 / 8);
  };
  tokens = std::max(tokens, prefix_times(4));
  if (layout.stages == 1) return tokens;
  // With this many micro-batches for each stage, a pipeline idles for under a fifth of a step.
  constexpr Index kMicroBatchesPerStage = 4;
  return std::clamp(workload.step_tokens / (kMicroBatchesPerStage * layout.stages),
                    std::max(kSmallestEfficientTokens, prefix_times(2)), tokens);
}

}  // namespace

Workload Workload::of(const Dataset& data, std::span<const std::int64_t> rows, Index step_rows) {
  Index largest_row = 0;
  Index max_sequences = 1;
  for (const std::int64_t row : rows) {
    const RowSize size = data.size(row);
    largest_row = std::max(largest_row, size.tokens);
    max_sequences = std::max(max_sequences, size.tokens / size.shortest_sequence);
  }
  const RowSize all = total_size(data, rows);
  return {.longest_sequence = all.longest_sequence,
          .step_tokens = std::min(all.tokens, largest_row * step_rows),
          .step_sequences = max_sequences * step_rows,
          .shortest_sequence = all.shortest_sequence};
}

void Workload::note_sharing(const MicroBatcher& step) {
  if (step.longest_prefix() == 0) return;
  shared_tokens = std::max(shared_tokens, step.longest_prefix());
  distinct_tokens = std::max(distinct_tokens, step.distinct_tokens());
}

Batch empty_batch(const TrainOptions& options, std::span<const Lora> adapter) {
  return {.adapter = adapter,
          .dropout = static_cast<float>(options.dropout),
          .whole_sequences = options.router_aux_loss > 0};
}

bool may_share_prefixes(const TrainOptions& options, const ModelSpec& spec,
                        Index longest_sequence) {
  const auto picks_keys = [=](const BlockSpec& block) {
    const auto* mixer = std::get_if<AttentionSpec>(&block.mixer);
    return mixer != nullptr && mixer->indexer.heads > 0 && longest_sequence > mixer->indexer.budget;
  };
  // Dropout, the balancing loss and the partial output each tell one row's tokens from another's.
  return options.share_prefixes && options.dropout == 0 && options.router_aux_loss == 0 &&
         !options.parallel.keep_partial_output && std::ranges::none_of(spec.blocks, picks_keys);
}

MemoryPlanner planner_for(ModelRuntime& runtime, const TrainOptions& options,
                          const ActiveAdapter& adapter) {
  return {runtime.base().on_rank().model_shard().spec, runtime.decoder(),
          empty_batch(options, adapter.loras), adapter.weights};
}

MemoryNeeds memory_needs(ModelRuntime& runtime, const TrainOptions& options,
                         const Workload& workload, Index limit,
                         const std::optional<MemoryPlan>& earlier) {
  const Memories memories = runtime.memories();
  const TrainedTensors& tensors = runtime.base().tensors();
  const RankWeights& weights = runtime.base().on_rank();
  const bool assembles_result = runtime.mesh().leads && !runtime.mesh().all.alone();
  const WeightMemory memory = weights.memory();
  // An adapter's starting values stay in memory, as does what opening the model had to compute.
  // The first of several ranks also puts a whole adapter together.
  const Index adapters = tensors.adapter() == nullptr ? 0 : (assembles_result ? 2 : 1);
  const Index beside = adapters * float_bytes(DType::F32, tensors.value_count());
  const Index all = memory.at_rest + memory.in_transit +
                    state_bytes(options.optimizer, weights.length()) + beside +
                    tensors.model().copied_bytes();
  return {.limit = limit,
          .fixed_bytes = memories.offloads() ? memory.offload_device : all,
          .blocks = static_cast<int>(weights.model_shard().blocks.count),
          .micro_batches_in_flight = runtime.pipeline().in_flight(),
          .longest_sequence = workload.longest_sequence,
          .longest_eval_sequence = workload.longest_eval_sequence,
          .step_tokens = workload.step_tokens,
          .step_sequences = workload.step_sequences,
          .shortest_sequence = workload.shortest_sequence,
          .micro_batch_tokens = options.micro_tokens,
          .preferred_tokens =
              earlier ? earlier->micro_batch_tokens : preferred_tokens(runtime, workload),
          .checkpointing = options.checkpointing,
          .min_checkpointed_blocks = earlier ? earlier->checkpointed_blocks : 0,
          .full_tuning = tensors.adapter() == nullptr,
          .shared_tokens = workload.shared_tokens,
          .on_gpu = memories.device.caps().has_own_memory,
          .offloaded_bytes = memories.offloads() ? all - memory.offload_device : 0};
}

}  // namespace graft
