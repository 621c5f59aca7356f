// A checkpoint's other forms.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/gguf_view.h"
#include "tensor/quantize.h"

namespace graft {

Checkpoint Checkpoint::quantized(DType type, ThreadPool& pool, Reporter& reporter) const {
  Checkpoint result = *this;
  std::map<DType, int> counts;
  for (ModuleId id = 0; id < modules().size(); ++id) {
    StoredTensor& weight = result.contents_.tensors[id].weight;
    const ModuleSpec& module = modules()[id];
    if (module.kind != ModuleKind::Linear || module.block == kNoBlock) continue;
    if (is_quantized(weight.type)) continue;
    const DType fitting = fitting_type(type, weight.row_length());
    if (!is_quantized(fitting)) {
      ++counts[weight.type];
      continue;
    }
    ++counts[fitting];
    QuantizedTensor made;
    try {
      made = quantize(weight, fitting, pool);
    } catch (const InputError& error) {
      fail_input("{}: tensor '{}': {}", path().string(), module.weight_name(), error.what());
    }
    release_pages(weight.bytes);
    weight = made.tensor;
    result.contents_.storage.push_back(made.storage);
    reporter.progress("Quantising", static_cast<double>(id), static_cast<double>(modules().size()),
                      "");
  }
  if (counts.empty()) {
    reporter.warning("--quantize has no effect, since the model is quantised already");
    return result;
  }
  reporter.progress("Quantising", 1, 1, "");
  for (const auto& [other, count] : counts) {
    if (other == type) continue;
    reporter.warning(
        fmt::format("{} weights are held as {}, since their rows are not whole {} blocks", count,
                    dtype_name(other), dtype_name(type)));
  }
  return result;
}

Checkpoint Checkpoint::as_converted(Reporter& reporter) const {
  Checkpoint result = *this;
  const std::vector<GgufPlace> places = gguf_places(*this);
  for (ModuleId id = 0; id < places.size(); ++id) {
    const float offset = places[id].form.offset;
    StoredTensor& weight = result.contents_.tensors[id].weight;
    if (offset == 0 || weight.type != DType::F16) continue;
    std::vector<float> values =
        with_offset(LazyTensor::of(weight), offset, Recompute::AsConverted).to_f32();
    for (float& value : values) value -= offset;
    weight = result.contents_.keep(std::move(values), weight.shape);
  }
  if (result.copied_bytes() == copied_bytes()) {
    reporter.warning(
        "--recompute as-converted has no effect, since GGUF's converter rounds nothing in this "
        "model");
  }
  return result;
}

Checkpoint Checkpoint::in_model_form() const {
  Checkpoint result = *this;
  for (ModuleTensors& tensors : result.contents_.tensors) {
    if (!tensors.form.transposed && !tensors.form.outputs) continue;
    const LazyModule module = lazy_module(tensors);
    tensors = {result.contents_.keep(module.weight.to_f32(), module.weight.shape)};
    if (module.bias)
      tensors.bias = result.contents_.keep(module.bias->to_f32(), module.bias->shape);
  }
  if (gguf() != nullptr) result.contents_.architecture = read_architecture(config());
  return result;
}

}  // namespace graft
