// A model of which only the config is at hand.
#include "weights/held_weight.h"
#include "weights/quantized_weights.h"

namespace graft {
namespace {

DType float_type_of(const Config& config) {
  const Config owner = config.has("text_config") ? config.section("text_config") : config;
  std::string name = config.text("dtype", config.text("torch_dtype", "bfloat16"));
  name = owner.text("dtype", owner.text("torch_dtype", name));
  if (name == "float32") return DType::F32;
  return name == "float16" ? DType::F16 : DType::BF16;
}

ModuleTensors outline_of(const ModuleSpec& module, DType floats, std::optional<DType> quantized) {
  const bool experts = module.kind == ModuleKind::Experts;
  const bool as_floats = !quantized || stays_float(module) || (quantized == DType::FP4 && !experts);
  ModuleTensors tensors{{as_floats ? floats : *quantized, module.weight_shape()}};
  if (module.has_bias) tensors.bias = {floats, module.bias_shape()};
  if (!experts) return tensors;
  Shape& shape = tensors.weight.shape;
  if (!as_floats) {
    tensors.form.transposed = module.stored_transposed;
    shape = {module.experts, module.out, module.in};
  }
  tensors.parts.assign(module.experts, {tensors.weight.type, {shape[1], shape[2]}});
  return tensors;
}

}  // namespace

ModelWeights ModelWeights::outline(const Path& path, Reporter& reporter) {
  if (is_gguf_file(path)) return open(path, reporter);
  ModelContents model{.config = read_folder_config(path)};
  model.architecture = read_architecture(model.config);
  const DType floats = float_type_of(model.config);
  const std::optional<DType> quantized = QuantizedWeights(model.config).type();
  for (const ModuleSpec& module : model.architecture.modules) {
    model.tensors.push_back(outline_of(module, floats, quantized));
  }
  return {path, std::move(model)};
}

}  // namespace graft
