#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "families/module.h"
#include "ops/pass.h"

namespace graft {

/// A tensor in its stored shape, at `data`, as a matrix whose rows run along its last axis.
Matrix as_matrix(std::byte* data, DType type, const Shape& shape);

/// A weight in its stored shape, turned to the [out, in] of Module::weight.
inline Parameter oriented(const Parameter& stored, const ModuleSpec& spec) {
  return spec.stored_transposed ? stored.transposed() : stored;
}

/// All of a model's modules, without LoRA.
class Weights {
 public:
  /// Modules without parameters, for the caller to fill.
  explicit Weights(std::span<const ModuleSpec> specs);

  // A copy's modules would point to the original's parts.
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  Weights(Weights&&) = default;
  Weights& operator=(Weights&&) = default;
  ~Weights() = default;

  Module& operator[](ModuleId id) { return modules_.at(id); }
  const Module& at(int block, Role role) const;

  /// Gives a module its whole weight, as `as_matrix` has transformers' shape of it.
  void set_weight(ModuleId id, const ModuleSpec& spec, const Parameter& stored);

  /// Gives a module its weight in runs of its outputs, each [outputs, in].
  void set_parts(ModuleId id, std::vector<Parameter> parts);

  /// The head's rows, which an adapter may have resized.
  Index vocabulary() const { return modules_.back().weight.value.rows; }

  /// Whether any module of the block trains in the pass.
  bool trains(int block, const Pass& pass) const;

 private:
  static constexpr int kAbsent = -1;

  std::vector<Module> modules_;
  /// What each module's `parts` points to.
  std::vector<std::vector<Parameter>> parts_;
  /// Each role's module: first for those outside the blocks, then for each block.
  std::vector<std::array<int, kRoleCount>> roles_;
};

}  // namespace graft
