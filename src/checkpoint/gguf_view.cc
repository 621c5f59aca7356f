#include "checkpoint/gguf_view.h"

#include <algorithm>
#include <memory>

#include "base/error.h"

namespace graft {
namespace {

LazyTensor owning(std::vector<float> values) {
  const auto kept = std::make_shared<const std::vector<float>>(std::move(values));
  return {.shape = {std::ssize(*kept)}, .decode = [kept](Index /*first*/, std::span<float> to) {
            std::ranges::copy(*kept, to.begin());
          }};
}

std::vector<ViewTensor> computed_tables(const Checkpoint& model) {
  std::vector<ViewTensor> tensors;
  if (const Gguf* file = model.gguf()) {
    for (const std::string& name : read_gguf_config(*file).tables) {
      tensors.push_back({name, LazyTensor::of(file->get(name))});
    }
    return tensors;
  }
  Reporter warned_with_the_metadata;
  for (auto& [name, values] :
       write_gguf_config(model.architecture(), warned_with_the_metadata).tables) {
    tensors.push_back({name, owning(std::move(values))});
  }
  return tensors;
}

bool writes_head(const Checkpoint& model, const ViewSettings& settings) {
  const bool differs = settings.untie_head || !model.spec().tied_head;
  if (!find_gguf_family(model.architecture()).always_tied) return differs || model.stores_head();
  if (differs) {
    fail_input(
        "{}: the head differs from the embedding, and llama.cpp always ties a {} model's; export "
        "it with --format hf",
        model.path().string(), model.family());
  }
  return false;
}

DType weight_type(const Checkpoint& model, ModuleId id, const LazyTensor& weight,
                  const ViewSettings& settings) {
  if (!settings.type && model.gguf() != nullptr) return model.tensors(id).weight.type;
  const DType type = settings.type.value_or(model.float_type());
  return weight.cols() % block_values(type) == 0 ? type : DType::F16;
}

}  // namespace

std::string gguf_architecture(const Checkpoint& model) {
  if (model.gguf() != nullptr) return model.gguf()->text("general.architecture");
  return gguf_architecture(model.architecture());
}

std::vector<GgufPlace> gguf_places(const Checkpoint& model) {
  return gguf_places(model.architecture(), model.gguf());
}

LazyTensor with_offset(const LazyTensor& tensor, float offset, Recompute recompute) {
  if (offset == 0) return tensor;
  const bool rounds = recompute == Recompute::AsConverted && tensor.type == DType::F16;
  return tensor.changed([offset, rounds](Index /*first*/, std::span<float> values) {
    for (float& value : values) {
      value += offset;
      if (rounds) value = f16_to_f32(f32_to_f16(value));
    }
  });
}

std::optional<std::vector<float>> rounded_by_converter(const StoredTensor& weight,
                                                       const GgufPlace& place) {
  if (!place.is_computed() || weight.type != DType::F16) return std::nullopt;
  std::vector<float> values = weight.to_f32();
  for (float& value : values) {
    value = place.model_value(f16_to_f32(f32_to_f16(place.stored_value(value))));
  }
  return values;
}

std::vector<ViewTensor> view_tensors(const Checkpoint& model, std::span<const LazyModule> modules,
                                     const ViewSettings& settings) {
  std::vector<ViewTensor> tensors = computed_tables(model);
  const std::vector<GgufPlace> places = gguf_places(model);
  ensure(modules.size() == places.size(), "tensors to view for every module");
  for (ModuleId id = 0; id < places.size(); ++id) {
    if (model.modules()[id].role == Role::Head && !writes_head(model, settings)) continue;
    const std::string& name = places[id].name;
    const StoredForm& form = places[id].form;
    const bool stays_f32 = places[id].stays_f32;
    LazyTensor weight = form.transposed ? modules[id].weight.transposed() : modules[id].weight;
    weight = with_offset(in_stored_order(weight, form), form.offset, settings.recompute);
    const DType type = stays_f32 ? DType::F32 : weight_type(model, id, weight, settings);
    tensors.push_back({name + ".weight", std::move(weight), type, id});
    if (const std::optional<LazyTensor>& bias = modules[id].bias) {
      tensors.push_back({name + ".bias", in_stored_order(*bias, form), DType::F32, id});
    }
  }
  return tensors;
}

std::vector<ViewTensor> view_tensors(const Checkpoint& model, const ViewSettings& settings) {
  return view_tensors(model, lazy_modules(model), settings);
}

bool ViewTensor::holds_any(const std::set<ModuleId>& weights,
                           const std::set<ModuleId>& biases) const {
  return module && (name.ends_with(".bias") ? biases : weights).contains(*module);
}

OutputTensor ViewTensor::output() const { return {name, values, file_type}; }

}  // namespace graft
