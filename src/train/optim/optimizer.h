#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "graft/train_options.h"

namespace graft {

/// An update rule. Its state is some named tensors of the parameters' shape, which start at zero.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  /// PyTorch's names, under which checkpoints hold them.
  virtual std::vector<std::string> state_names() const = 0;

  /// `step` has the values, their gradient and the hyperparameters. Leaves the gradient zero.
  virtual void apply(Backend& backend, Update step, std::span<const Matrix> state) const = 0;
};

const UpdateRule& update_rule(Optimizer optimizer);

/// What the values' state takes, for each of them.
inline Index state_bytes(Optimizer optimizer, Index values) {
  return std::ssize(update_rule(optimizer).state_names()) * float_bytes(DType::F32, values);
}

}  // namespace graft
