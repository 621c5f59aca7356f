#include "model/weights.h"

#include <algorithm>

#include "adapters/adapter.h"
#include "backend/device_tensor.h"
#include "backend/transfers.h"
#include "platform/error.h"

namespace graft {

Matrix as_matrix(std::byte* data, DType type, const Shape& shape) {
  return Matrix::dense(data, type, element_count(shape) / shape.back(), shape.back());
}

Weights::Weights(std::span<const ModuleSpec> specs) : modules_(specs.size()), parts_(specs.size()) {
  std::array<int, kRoleCount> none{};
  none.fill(kAbsent);
  for (ModuleId id = 0; id < specs.size(); ++id) {
    const std::size_t place = specs[id].block - kNoBlock;
    if (place >= roles_.size()) roles_.resize(place + 1, none);
    roles_[place][static_cast<std::size_t>(specs[id].role)] = static_cast<int>(id);
    modules_[id].key = id;
  }
}

Weights Weights::load(const ModelWeights& model, const AdapterData* adapter, Backend& backend) {
  model.check_unchanged();
  Weights weights(model.modules());
  weights.source_ = &model;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    const ModuleTensors& tensors = model.tensors(id);
    weights.load_weight(id, model.modules()[id], tensors, backend);
    if (tensors.bias) weights[id].bias = {weights.copy_as_f32(*tensors.bias, backend)};
  }
  if (adapter == nullptr) return weights;
  for (const SavedModule& saved : adapter->saved) {
    if (saved.weight)
      weights.load_weight(saved.module, model.modules()[saved.module], {*saved.weight}, backend);
    if (saved.bias) weights[saved.module].bias = {weights.copy_as_f32(*saved.bias, backend)};
  }
  for (const LoraPair& pair : adapter->pairs) {
    weights[pair.module].lora = {.a = {weights.upload(pair.a, backend)},
                                 .b = {weights.upload(pair.b, backend)},
                                 .scale = adapter->scale(pair)};
  }
  return weights;
}

void Weights::load_weight(ModuleId id, const ModuleSpec& spec, const ModuleTensors& tensors,
                          Backend& backend) {
  if (!spec.is_matrix()) return set_weight(id, spec, {copy_as_f32(tensors.weight, backend)});
  ModuleSpec layout = spec;
  layout.stored_transposed = spec.stored_transposed != tensors.form.transposed;
  if (tensors.parts.empty()) return set_weight(id, layout, {upload(tensors.weight, backend)});
  std::vector<Parameter> parts;
  for (const StoredTensor& part : tensors.parts) {
    parts.push_back(oriented({upload(part, backend)}, layout));
  }
  set_parts(id, std::move(parts));
}

void Weights::set_parts(ModuleId id, std::vector<Parameter> parts) {
  parts_.at(id) = std::move(parts);
  modules_[id].parts = parts_[id];
  modules_[id].weight = {};
}

void Weights::set_weight(ModuleId id, const ModuleSpec& spec, const Parameter& stored) {
  parts_.at(id).clear();
  for (Index expert = 0; expert < spec.experts; ++expert) {
    const Index rows = stored.value.rows / spec.experts;
    parts_[id].push_back(oriented(stored.row_range(expert * rows, rows), spec));
  }
  modules_[id].parts = parts_[id];
  modules_[id].weight = parts_[id].empty() ? oriented(stored, spec) : Parameter{};
}

const Module& Weights::at(int block, Role role) const {
  const int id = roles_.at(block - kNoBlock)[static_cast<std::size_t>(role)];
  ensure(id != kAbsent, "a module for each role that the spec implies");
  return modules_[id];
}

void Weights::check_unchanged() const {
  if (source_ != nullptr) source_->check_unchanged();
}

bool Weights::trains(int block) const {
  return std::ranges::any_of(roles_.at(block - kNoBlock),
                             [this](int id) { return id != kAbsent && modules_[id].trains(); });
}

Matrix Weights::upload(const StoredTensor& tensor, Backend& backend) {
  DeviceTensor shared(backend, tensor);
  buffers_.push_back(std::move(shared.holder));
  return shared.matrix;
}

Matrix Weights::copy_as_f32(const StoredTensor& tensor, Backend& backend) {
  const std::vector<float> values = tensor.to_f32();
  const Buffer memory = backend.allocate(storage_bytes(DType::F32, std::ssize(values)));
  buffers_.push_back(memory);
  write_bytes(backend, std::as_bytes(std::span(values)), memory.get());
  return as_matrix(memory.get(), DType::F32, tensor.shape);
}

}  // namespace graft
