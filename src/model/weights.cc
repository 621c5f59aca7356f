#include "model/weights.h"

#include <algorithm>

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

bool Weights::trains(int block, const Pass& pass) const {
  return std::ranges::any_of(roles_.at(block - kNoBlock),
                             [&](int id) { return id != kAbsent && pass.trains(modules_[id]); });
}

}  // namespace graft
