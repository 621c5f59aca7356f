#pragma once

#include <set>
#include <vector>

#include "adapters/adapter.h"
#include "weights/gguf_view.h"

namespace graft {

/// A model's modules before and after an adapter, as transformers has them. The model and the
/// adapter must outlive it.
struct MergedModel {
  /// `adapter` may be null. Nothing is computed until rows are read, and then in f32.
  MergedModel(const ModelWeights& model, const AdapterData* adapter);

  bool changes(const ViewTensor& tensor) const {
    return tensor.holds_any(changed_weights, changed_biases);
  }

  std::vector<LazyModule> base;
  std::vector<LazyModule> merged;
  /// The modules whose weight, and whose bias, the adapter replaces or updates.
  std::set<ModuleId> changed_weights;
  std::set<ModuleId> changed_biases;
  /// The head still equals the embedding.
  bool tied = false;
};

}  // namespace graft
