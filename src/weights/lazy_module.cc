#include "weights/lazy_module.h"

namespace graft {
namespace {

LazyTensor reordered(LazyTensor tensor, const StoredForm& form,
                     Index (Order::*source)(Index) const) {
  if (form.outputs) {
    const auto output = std::bind_front(source, form.outputs);
    tensor = tensor.shape.size() > 1 ? tensor.with_rows(output) : tensor.with_columns(output);
  }
  return form.inputs ? tensor.with_columns(std::bind_front(source, form.inputs)) : tensor;
}

LazyTensor whole_weight(const ModuleTensors& stored) {
  if (stored.parts.empty()) return LazyTensor::of(stored.weight);
  std::vector<LazyTensor> parts;
  parts.reserve(stored.parts.size());
  for (const StoredTensor& part : stored.parts) parts.push_back(LazyTensor::of(part));
  return LazyTensor::joined(std::move(parts), stored.weight.shape);
}

}  // namespace

LazyTensor in_stored_order(const LazyTensor& tensor, const StoredForm& form) {
  return reordered(tensor, form, &Order::model);
}

LazyTensor in_model_order(const LazyTensor& tensor, const StoredForm& form) {
  return reordered(tensor, form, &Order::stored);
}

ModuleTensors split_experts(const StoredTensor& fused) {
  ModuleTensors tensors{.weight = {fused.type, fused.shape}};
  const Index rows = fused.shape.at(1);
  for (Index expert = 0; expert < fused.shape.front(); ++expert) {
    tensors.parts.push_back(fused.row_range(expert * rows, rows));
  }
  return tensors;
}

LazyModule lazy_module(const ModuleTensors& stored) {
  LazyModule module{in_model_order(whole_weight(stored), stored.form)};
  if (stored.form.transposed) module.weight = module.weight.transposed();
  if (stored.bias)
    module.bias = in_model_order(LazyTensor::of(*stored.bias), bias_form(stored.form));
  return module;
}

std::vector<LazyModule> lazy_modules(const ModelWeights& model) {
  model.check_unchanged();
  std::vector<LazyModule> modules;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    modules.push_back(lazy_module(model.tensors(id)));
  }
  return modules;
}

}  // namespace graft
