#include "checkpoint/lazy_module.h"

namespace graft {
namespace {

template <class Source>
LazyTensor reordered(const LazyTensor& tensor, const Source& source_of) {
  if (tensor.shape.size() > 1) return tensor.with_rows(source_of);
  return tensor.changed([source_of](Index /*first*/, std::span<float> values) {
    const std::vector<float> before(values.begin(), values.end());
    for (Index i = 0; i < std::ssize(values); ++i) values[i] = before[source_of(i)];
  });
}

}  // namespace

LazyTensor in_stored_order(const LazyTensor& tensor, const StoredForm& form) {
  if (!form.outputs) return tensor;
  return reordered(tensor, [form](Index row) { return form.outputs.model(row); });
}

LazyTensor in_model_order(const LazyTensor& tensor, const StoredForm& form) {
  if (!form.outputs) return tensor;
  return reordered(tensor, [form](Index row) { return form.outputs.stored(row); });
}

LazyModule lazy_module(const ModuleTensors& stored) {
  LazyModule module{in_model_order(LazyTensor::of(stored.weight), stored.form)};
  if (stored.form.transposed) module.weight = module.weight.transposed();
  if (stored.bias) module.bias = in_model_order(LazyTensor::of(*stored.bias), stored.form);
  return module;
}

std::vector<LazyModule> lazy_modules(const Checkpoint& model) {
  std::vector<LazyModule> modules;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    modules.push_back(lazy_module(model.tensors(id)));
  }
  return modules;
}

}  // namespace graft
