#include "runtime/weight_set.h"

#include <atomic>
#include <cstring>

namespace graft {

WeightSet::WeightSet(ModelWeights model, std::optional<AdapterData> adapter, const Mesh& mesh,
                     Memories memories, const WeightSettings& settings, bool beside_base)
    : model_(std::move(model)),
      adapter_(std::move(adapter)),
      tensors_(model_, adapter_ ? &*adapter_ : nullptr, !settings.trains),
      stands_in_(beside_base && !adapter_.value().saved.empty()),
      on_rank_(tensors_, mesh, memories,
               {.compute = memories.device.compute_type(),
                .quantized = settings.quantized,
                .by_rows = settings.parallel.memory.use_orig_params,
                .offloads = memories.offloads(),
                .holds_frozen = !beside_base || stands_in_},
               {.keeps_blocks = settings.parallel.shard == Sharding::GradOp,
                .limits_gathers = settings.parallel.memory.limit_all_gathers}) {}

ActiveAdapter WeightSet::active() const {
  ActiveAdapter adapter{on_rank_.loras(), stands_in_ ? &on_rank_.weights() : nullptr};
  std::memcpy(adapter.digest.data(), &version_, sizeof version_);
  return adapter;
}

void WeightSet::load(int threads, Reporter& reporter) {
  model_.check_unchanged();
  on_rank_.load_frozen(threads, reporter);
  mark_changed();
}

void WeightSet::read(const TensorSource& values) {
  on_rank_.read_pieces(values, on_rank_.values());
  mark_changed();
}

void WeightSet::mark_changed() {
  // One count for all sets, so that no two ever have the same version.
  static std::atomic<std::uint64_t> versions = 0;
  version_ = ++versions;
  on_rank_.forget_gathered();
}

}  // namespace graft
