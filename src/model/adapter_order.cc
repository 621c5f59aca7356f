#include "model/adapter_order.h"

#include <deque>

#include "weights/lazy_module.h"

namespace graft {
namespace {

AdapterData reordered(AdapterData adapter, const ModelWeights& model,
                      LazyTensor (*reorder)(const LazyTensor&, const StoredForm&)) {
  struct Storage {
    std::shared_ptr<const void> unchanged;
    std::deque<std::vector<float>> changed;
  };
  const auto storage = std::make_shared<Storage>(Storage{adapter.storage});
  const auto apply = [&](StoredTensor& tensor, const StoredForm& form) {
    if (!form.outputs && !form.inputs) return;
    storage->changed.push_back(reorder(LazyTensor::of(tensor), form).to_f32());
    tensor = StoredTensor::of(storage->changed.back(), tensor.shape);
  };
  for (LoraPair& pair : adapter.pairs) {
    const StoredForm& form = model.tensors(pair.module).form;
    apply(pair.a, lora_a_form(form));
    apply(pair.b, lora_b_form(form));
  }
  for (SavedModule& saved : adapter.saved) {
    const StoredForm& form = model.tensors(saved.module).form;
    if (saved.weight) apply(*saved.weight, form);
    if (saved.bias) apply(*saved.bias, bias_form(form));
  }
  adapter.storage = storage;
  return adapter;
}

}  // namespace

AdapterData adapter_in_stored_order(const AdapterData& adapter, const ModelWeights& model) {
  return reordered(adapter, model, in_stored_order);
}

AdapterData adapter_in_model_order(const AdapterData& adapter, const ModelWeights& model) {
  return reordered(adapter, model, in_model_order);
}

}  // namespace graft
