#include "model/weights.h"

#include <algorithm>

#include "base/error.h"
#include "lora/adapter.h"

namespace graft {

Matrix as_matrix(std::byte* data, DType type, const Shape& shape) {
  return Matrix::dense(data, type, shape.size() == 1 ? 1 : shape.front(), shape.back());
}

Weights::Weights(std::span<const ModuleSpec> specs) : modules_(specs.size()) {
  std::array<int, kRoleCount> none{};
  none.fill(kAbsent);
  for (ModuleId id = 0; id < specs.size(); ++id) {
    const std::size_t place = specs[id].block - kNoBlock;
    if (place >= roles_.size()) roles_.resize(place + 1, none);
    roles_[place][static_cast<std::size_t>(specs[id].role)] = static_cast<int>(id);
    modules_[id].key = id;
  }
}

Weights Weights::load(const Checkpoint& model, const AdapterData* adapter, Backend& backend) {
  Weights weights(model.modules());
  const auto set_weight = [&](ModuleId id, const StoredTensor& tensor) {
    const ModuleSpec& spec = model.modules()[id];
    weights[id].weight = !spec.is_matrix() ? Parameter{weights.copy_as_f32(tensor, backend)}
                                           : oriented({weights.share(tensor, backend)}, spec);
  };
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    const ModuleTensors& tensors = model.tensors(id);
    set_weight(id, tensors.weight);
    if (tensors.form.transposed) weights[id].weight = weights[id].weight.transposed();
    if (tensors.bias) weights[id].bias = {weights.copy_as_f32(*tensors.bias, backend)};
  }
  if (adapter == nullptr) return weights;
  for (const SavedModule& saved : adapter->saved) {
    if (saved.weight) set_weight(saved.module, *saved.weight);
    if (saved.bias) weights[saved.module].bias = {weights.copy_as_f32(*saved.bias, backend)};
  }
  for (const LoraPair& pair : adapter->pairs) {
    weights[pair.module].lora = {.a = {weights.share(pair.a, backend)},
                                 .b = {weights.share(pair.b, backend)},
                                 .scale = adapter->scale(pair)};
  }
  return weights;
}

const Module& Weights::at(int block, Role role) const {
  const int id = roles_.at(block - kNoBlock)[static_cast<std::size_t>(role)];
  ensure(id != kAbsent, "a module for each role that the spec implies");
  return modules_[id];
}

bool Weights::trains(int block) const {
  return std::ranges::any_of(roles_.at(block - kNoBlock),
                             [this](int id) { return id != kAbsent && modules_[id].trains(); });
}

Matrix Weights::share(const StoredTensor& tensor, Backend& backend) {
  Matrix matrix = tensor.matrix();
  matrix.data = buffers_.emplace_back(backend.share(tensor.bytes)).get();
  return matrix;
}

Matrix Weights::copy_as_f32(const StoredTensor& tensor, Backend& backend) {
  const std::vector<float> values = tensor.to_f32();
  buffers_.push_back(backend.allocate(storage_bytes(DType::F32, std::ssize(values))));
  const Matrix matrix = as_matrix(buffers_.back().get(), DType::F32, tensor.shape);
  backend.upload(values, matrix);
  return matrix;
}

}  // namespace graft
