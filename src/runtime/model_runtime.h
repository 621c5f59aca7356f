#pragma once

#include <memory>

#include "parallel/pipeline.h"
#include "runtime/devices.h"
#include "runtime/memory_budget.h"
#include "runtime/weight_set.h"

namespace graft {

/// One model, loaded once on one rank. It owns the backends, the mesh, the base weights and the
/// memory budget. Training, scoring and generation all run on it, one call at a time and in any
/// order.
class ModelRuntime {
 public:
  /// Takes no memory until `load`, and so also serves to plan a run. `adapter` is part of the base.
  ModelRuntime(Devices devices, Mesh mesh, ModelWeights model, std::optional<AdapterData> adapter,
               const WeightSettings& settings);
  ModelRuntime(const ModelRuntime&) = delete;
  ModelRuntime& operator=(const ModelRuntime&) = delete;

  /// A frozen model on one rank, loaded. `model` has the adapter's vocabulary, if there is one.
  static std::unique_ptr<ModelRuntime> open(const ModelWeights& model,
                                            std::optional<AdapterData> adapter,
                                            const RuntimeOptions& options, Reporter& reporter);

  /// It involves no other rank.
  void load(int threads, Reporter& reporter);

  Backend& backend() const { return *devices_.device; }
  Memories memories() const { return devices_.memories(); }
  const Mesh& mesh() const { return mesh_; }
  const ModelWeights& model() const { return base_.tensors().model(); }
  WeightSet& base() { return base_; }
  const WeightSet& base() const { return base_; }
  Pipeline& pipeline() { return pipeline_; }
  Decoder& decoder() { return pipeline_.decoder(); }

  /// Whether this rank can run the model without the others.
  bool has_whole_model() const;

  /// One more adapter on the base's frozen weights, for a rank that is alone. It must not outlive
  /// the runtime. Any thread may add one that does not train.
  std::shared_ptr<WeightSet> add_adapter(AdapterData adapter, bool trains);

  MemoryBudget& budget() { return budget_; }

 private:
  Devices devices_;
  Mesh mesh_;
  WeightSet base_;
  Pipeline pipeline_;
  MemoryBudget budget_;
};

}  // namespace graft
