#pragma once

#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "formats/lazy_tensor.h"

namespace graft {

/// A module's tensors with transformers' shapes, order and values, whatever file they are from.
struct LazyModule {
  LazyTensor weight;
  std::optional<LazyTensor> bias;
};

LazyModule lazy_module(const ModuleTensors& stored);

/// One for each of the model's modules. A tied head gives the embedding's weight.
std::vector<LazyModule> lazy_modules(const Checkpoint& model);

/// A tensor whose first axis is a module's outputs, from transformers' order to `form`'s, and back.
LazyTensor in_stored_order(const LazyTensor& tensor, const StoredForm& form);
LazyTensor in_model_order(const LazyTensor& tensor, const StoredForm& form);

}  // namespace graft
