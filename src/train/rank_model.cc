#include "train/rank_model.h"

#include <algorithm>

#include "train/options.h"

namespace graft {

RankModel::RankModel(const TrainOptions& options, const TrainedTensors& tensors, const Mesh& mesh,
                     Memories memories)
    : weights(tensors, mesh, memories,
              {.compute = memories.device.compute_type(),
               .quantized = quantized_type(options.runtime.quantize),
               .by_rows = options.parallel.memory.use_orig_params,
               .offloads = memories.offloads()},
              {.keeps_blocks = options.parallel.shard == Sharding::GradOp,
               .limits_gathers = options.parallel.memory.limit_all_gathers}),
      parameters(weights, options.optimizer, memories.home),
      pipeline(weights, mesh.stages, memories.device, options.parallel.keep_partial_output),
      options_(options),
      tensors_(tensors),
      layout_(mesh.layout),
      assembles_result_(mesh.leads && mesh.layout.ranks > 1),
      memories_(memories) {}

Batch RankModel::empty_batch() const {
  return {.dropout = static_cast<float>(options_.dropout),
          .whole_sequences = options_.router_aux_loss > 0};
}

bool RankModel::shares_prefixes(Index longest_sequence) const {
  const auto picks_keys = [=](const BlockSpec& block) {
    const auto* mixer = std::get_if<AttentionSpec>(&block.mixer);
    return mixer != nullptr && mixer->indexer.heads > 0 && longest_sequence > mixer->indexer.budget;
  };
  // Dropout, the balancing loss and the partial output each tell one row's tokens from another's.
  return options_.share_prefixes && options_.dropout == 0 && options_.router_aux_loss == 0 &&
         !options_.parallel.keep_partial_output &&
         std::ranges::none_of(tensors_.model().spec().blocks, picks_keys);
}

Index RankModel::preferred_tokens(const Workload& workload) const {
  Index tokens = memories_.device.caps().micro_batch_tokens;
  tokens *= micro_batch_size_factor(tensors_.model().spec());
  // Each pass gathers the weights anew.
  constexpr Index kShardedFactor = 4;
  if (layout_.shards > 1 || memories_.offloads()) tokens *= kShardedFactor;
  // Each pass also computes a shared prefix anew. Later steps may be a little larger than those
  // seen.
  const auto prefix_times = [&](Index factor) {
    return std::min(factor * workload.shared_tokens, workload.distinct_tokens * 9 / 8);
  };
  tokens = std::max(tokens, prefix_times(4));
  if (layout_.stages == 1) return tokens;
  // With this many passes for each stage, a pipeline idles for under a fifth of a step.
  constexpr Index kPassesPerStage = 4;
  return std::clamp(workload.step_tokens / (kPassesPerStage * layout_.stages),
                    std::max(kSmallestEfficientTokens, prefix_times(2)), tokens);
}

MemoryNeeds RankModel::needs(const Workload& workload, Index limit,
                             const std::optional<MemoryPlan>& earlier) const {
  const WeightMemory memory = weights.memory();
  // An adapter's starting values stay in memory, as does what opening the model had to compute.
  // The first of several ranks also puts a whole adapter together.
  const Index adapters = tensors_.adapter() == nullptr ? 0 : (assembles_result_ ? 2 : 1);
  const Index beside = adapters * float_bytes(DType::F32, tensors_.value_count());
  const Index all = memory.at_rest + memory.in_transit + parameters.moment_bytes() + beside +
                    tensors_.model().copied_bytes();
  return {.limit = limit,
          .fixed_bytes = memories_.offloads() ? memory.offload_device : all,
          .blocks = static_cast<int>(weights.model_shard().blocks.count),
          .micro_batches_in_flight = pipeline.in_flight(),
          .longest_sequence = workload.longest_sequence,
          .longest_eval_sequence = workload.longest_eval_sequence,
          .step_tokens = workload.step_tokens,
          .step_sequences = workload.step_sequences,
          .shortest_sequence = workload.shortest_sequence,
          .micro_batch_tokens = options_.micro_tokens,
          .preferred_tokens = earlier ? earlier->micro_batch_tokens : preferred_tokens(workload),
          .checkpointing = options_.checkpointing,
          .min_checkpointed_blocks = earlier ? earlier->checkpointed_blocks : 0,
          .full_tuning = tensors_.adapter() == nullptr,
          .shared_tokens = workload.shared_tokens,
          .on_gpu = memories_.device.caps().has_own_memory,
          .offloaded_bytes = memories_.offloads() ? all - memory.offload_device : 0};
}

void RankModel::start(const MemoryPlan& plan, const TensorSource& values, int threads,
                      Reporter& reporter) {
  weights.load_frozen(threads, reporter);
  parameters.allocate();
  parameters.read(Quantity::Value, values);
  pipeline.reserve(plan.pass);
}

}  // namespace graft
