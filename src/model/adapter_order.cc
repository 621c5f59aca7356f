#include "model/adapter_order.h"

#include <deque>

#include "checkpoint/lazy_module.h"

namespace graft {
namespace {

AdapterData reordered(AdapterData adapter, const Checkpoint& model,
                      LazyTensor (*reorder)(const LazyTensor&, const StoredForm&)) {
  struct Storage {
    std::shared_ptr<const void> unchanged;
    std::deque<std::vector<float>> changed;
  };
  const auto storage = std::make_shared<Storage>(Storage{adapter.storage});
  const auto apply = [&](ModuleId module, StoredTensor& tensor) {
    const StoredForm& form = model.tensors(module).form;
    if (!form.outputs) return;
    storage->changed.push_back(reorder(LazyTensor::of(tensor), form).to_f32());
    tensor = StoredTensor::of(storage->changed.back(), tensor.shape);
  };
  for (LoraPair& pair : adapter.pairs) apply(pair.module, pair.b);
  for (SavedModule& saved : adapter.saved) {
    if (saved.weight) apply(saved.module, *saved.weight);
    if (saved.bias) apply(saved.module, *saved.bias);
  }
  adapter.storage = storage;
  return adapter;
}

}  // namespace

AdapterData adapter_in_stored_order(const AdapterData& adapter, const Checkpoint& model) {
  return reordered(adapter, model, in_stored_order);
}

AdapterData adapter_in_model_order(const AdapterData& adapter, const Checkpoint& model) {
  return reordered(adapter, model, in_model_order);
}

}  // namespace graft
