#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/gguf_view.h"
#include "lora/gguf_adapter.h"

namespace graft {
namespace {

[[noreturn]] void refuse(const ModuleSpec& module, std::string_view part) {
  fail_input(
      "a GGUF adapter cannot hold {} '{}'; merge it with --format gguf, or train with --targets "
      "that leave it out",
      part, module.name);
}

void check_applies(const ModuleSpec& module, const Checkpoint& model) {
  const bool is_shared = module.role == Role::Embedding || module.role == Role::Head;
  // llama.cpp finds factors by their weight's name, which a tied head and its embedding share.
  if (is_shared && model.spec().tied_head) refuse(module, "LoRA on the tied weight");
  if (module.block == kNoBlock && !is_shared) refuse(module, "what llama.cpp ignores: LoRA on");
}

/// The alpha that gives this pair's scale when it is divided by the rank.
float plain_alpha(const AdapterData& adapter, const LoraPair& pair) {
  return static_cast<float>(pair.alpha * (adapter.rslora ? std::sqrt(pair.rank()) : 1));
}

/// The commonest, but never 0, which llama.cpp takes for "no scale".
float shared_alpha(const AdapterData& adapter) {
  std::map<float, int> counts = {{1.0F, 0}};
  for (const LoraPair& pair : adapter.pairs) ++counts[plain_alpha(adapter, pair)];
  counts.erase(0.0F);
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

LazyTensor times(const LazyTensor& tensor, float factor, const ModuleSpec& module) {
  return tensor.changed([factor, &module](Index /*first*/, std::span<float> values) {
    for (float& value : values) value *= factor;
    check_finite(values, module);
  });
}

}  // namespace

GgufAdapterContents gguf_adapter_contents(const AdapterData& adapter, const Checkpoint& model,
                                          DType type) {
  for (const SavedModule& saved : adapter.saved) {
    refuse(model.modules()[saved.module], saved.weight ? "the saved weight of" : "the bias of");
  }
  const float alpha = shared_alpha(adapter);
  GgufAdapterContents contents;
  contents.metadata = {{"general.architecture", GgufValue::text(gguf_architecture(model))},
                       {"general.type", GgufValue::text("adapter")},
                       {"general.quantization_version", GgufValue::u32(2)},
                       {"adapter.type", GgufValue::text("lora")},
                       {"adapter.lora.alpha", GgufValue::f32(alpha)}};
  const auto add = [&](const std::string& name, const LazyTensor& values) {
    const bool fits = values.cols() % block_values(type) == 0;
    contents.tensors.push_back({name, values, fits ? type : DType::F16});
  };
  const std::vector<GgufPlace> places = gguf_places(model);
  for (const LoraPair& pair : adapter.pairs) {
    const ModuleSpec& module = model.modules()[pair.module];
    const GgufPlace& place = places[pair.module];
    check_applies(module, model);
    const LazyTensor a = times(LazyTensor::of(pair.a), 1, module);
    const LazyTensor b = times(LazyTensor::of(pair.b), plain_alpha(adapter, pair) / alpha, module);
    add(place.name + ".weight.lora_a", module.kind == ModuleKind::Embedding ? a.transposed() : a);
    add(place.name + ".weight.lora_b", in_stored_order(b, place.form));
  }
  return contents;
}

}  // namespace graft
