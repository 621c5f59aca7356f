#pragma once

#include "base/hash.h"
#include "graft/parallel.h"
#include "parallel/rank_weights.h"

namespace graft {

/// An adapter as a pass uses it. The default one is the runtime's base.
struct ActiveAdapter {
  /// By module.
  std::span<const Lora> loras;
  /// Set if it replaces whole modules. It then shares no batch with another adapter.
  const Weights* weights = nullptr;
  /// The version of its weights. The prefix cache keeps the pages of each version apart.
  Digest digest{};
};

struct WeightSettings {
  /// The adapter or, without one, the whole model.
  bool trains = false;
  /// Each rank quantises its own part of the frozen weights.
  std::optional<DType> quantized;
  ParallelOptions parallel;
};

/// What a rank holds of a model with at most one adapter, and the gradient of what trains.
class WeightSet {
 public:
  /// Takes no memory until `load`. One that lies `beside_base` holds frozen weights only if its
  /// adapter replaces some, and then uses the others in place.
  WeightSet(ModelWeights model, std::optional<AdapterData> adapter, const Mesh& mesh,
            Memories memories, const WeightSettings& settings, bool beside_base);

  const TrainedTensors& tensors() const { return tensors_; }
  RankWeights& on_rank() { return on_rank_; }
  const RankWeights& on_rank() const { return on_rank_; }
  ActiveAdapter active() const;

  /// It involves no other rank.
  void load(int threads, Reporter& reporter);

  /// Sets the trained values.
  void read(const TensorSource& values);
  /// Whoever else changes them calls this, which starts a new version.
  void mark_changed();

 private:
  ModelWeights model_;
  std::optional<AdapterData> adapter_;
  TrainedTensors tensors_;
  bool stands_in_;
  RankWeights on_rank_;
  std::uint64_t version_ = 0;
};

}  // namespace graft
