#pragma once

#include <optional>
#include <vector>

#include "formats/lazy_tensor.h"
#include "weights/model_weights.h"

namespace graft {

/// A module's tensors with transformers' shapes, order and values, whatever file they are from.
struct LazyModule {
  LazyTensor weight;
  std::optional<LazyTensor> bias;
};

LazyModule lazy_module(const ModuleTensors& stored);

/// One for each of the model's modules. A tied head gives the embedding's weight.
std::vector<LazyModule> lazy_modules(const ModelWeights& model);

/// From transformers' order to `form`'s, and back. The tensor's rows are a module's outputs, of one
/// expert after the other, and its columns the inputs; or it is a vector of outputs. Neither
/// function transposes.
LazyTensor in_stored_order(const LazyTensor& tensor, const StoredForm& form);
LazyTensor in_model_order(const LazyTensor& tensor, const StoredForm& form);

/// The forms, for those two, of a bias and of LoRA's factors beside a weight of this form.
inline StoredForm bias_form(const StoredForm& weight) { return {.inputs = weight.outputs}; }
inline StoredForm lora_a_form(const StoredForm& weight) { return {.inputs = weight.inputs}; }
inline StoredForm lora_b_form(const StoredForm& weight) { return {.outputs = weight.outputs}; }

/// A tensor of three axes as ModuleTensors has it, with a part for each expert.
ModuleTensors split_experts(const StoredTensor& fused);

}  // namespace graft
