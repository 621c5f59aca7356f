#include "train/gpu_choice.h"

#include <set>

#include "platform/error.h"
#include "weights/held_weight.h"

namespace graft {

Index resident_bytes(const TrainOptions& options, const ModelWeights& model,
                     const RankLayout& layout) {
  if (options.parallel.memory.offload_to_cpu) return 0;
  Index bytes = model.weight_bytes();
  if (options.method == Method::Full) {
    // Values and gradients, and AdamW's two moments.
    bytes = float_bytes(DType::F32, model.parameter_count()) *
            (options.optimizer == Optimizer::AdamW ? 4 : 2);
  } else if (const std::optional<DType> type = quantized_type(options.runtime.quantize)) {
    bytes = storage_bytes(*type, model.parameter_count());
  }
  return bytes / layout.tensor / layout.stages / std::max(layout.shards, layout.experts);
}

std::optional<Gpu> agree_on_gpus(World& world, const std::optional<Gpu>& own, bool insists,
                                 Reporter& reporter) {
  if (world.group().alone()) return own;
  if (!world.any(own.has_value())) return std::nullopt;
  const bool some_lack_one = world.any(!own);
  const auto identities = gather_values(world.group(), own.value_or(Gpu{}).identity);
  const std::size_t distinct = std::set(identities.begin(), identities.end()).size();
  try {
    world.together([&] {
      if (some_lack_one) fail_input("only some ranks have a GPU that can be used");
      if (distinct < identities.size()) {
        fail_input("{} ranks have {} GPU{}, and each needs its own; start fewer ranks",
                   identities.size(), distinct, distinct == 1 ? "" : "s");
      }
      require_nccl();
    });
  } catch (const InputError& error) {
    if (insists) throw;
    // All ranks go on, so a later failure of one is that one's alone.
    world.together([] {});
    reporter.notice(fmt::format("Using the CPU: {}", error.what()));
    return std::nullopt;
  }
  return own;
}

}  // namespace graft
