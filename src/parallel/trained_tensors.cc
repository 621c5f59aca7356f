#include "parallel/trained_tensors.h"

#include <algorithm>
#include <array>

#include "adapters/factors.h"
#include "adapters/token_rows.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::array kParts = {TensorPart::Weight, TensorPart::Bias, TensorPart::LoraA,
                               TensorPart::LoraB};

bool decays(const ModuleSpec& module, TensorPart part) {
  const bool is_bias = part == TensorPart::Bias || module.role == Role::DeltaDecayBias;
  // An indexer only picks keys. PyTorch's optimizers pass over a parameter that has no gradient.
  return !is_bias && module.kind != ModuleKind::Norm && module.role != Role::IndexProjection;
}

}  // namespace

TrainedTensors::TrainedTensors(const ModelWeights& model, const AdapterData* adapter, bool frozen)
    : model_(model), adapter_(adapter) {
  if (frozen) return;
  if (adapter == nullptr) {
    for (ModuleId id = 0; id < model.modules().size(); ++id) {
      const ModuleSpec& module = model.modules()[id];
      if (module.is_buffer) continue;
      add(id, TensorPart::Weight, module.weight_shape());
      if (module.has_bias) add(id, TensorPart::Bias, module.bias_shape());
    }
    return;
  }
  for (const LoraPair& pair : adapter->pairs) {
    add(pair.module, TensorPart::LoraA, pair.a.shape);
    add(pair.module, TensorPart::LoraB, pair.b.shape);
    if (selected_tokens(pair, model.modules()[pair.module]).empty()) continue;
    TrainedTensor& a = tensors_[tensors_.size() - 2];
    TrainedTensor& b = tensors_.back();
    a.holds_token_rows = b.fixed = true;
    a.decays = b.decays = false;
  }
  for (const SavedModule& module : adapter->saved) {
    if (!module.trained) continue;
    if (module.weight) add(module.module, TensorPart::Weight, module.weight->shape);
    if (module.bias) add(module.module, TensorPart::Bias, module.bias->shape);
  }
}

void TrainedTensors::add(ModuleId module, TensorPart part, const Shape& shape) {
  constexpr std::array kNames = {"weight", "bias", "lora_A", "lora_B"};
  const ModuleSpec& spec = model_.modules()[module];
  if (spec.role == Role::Head && part == TensorPart::Weight && ties_head()) {
    const std::size_t embedding = places_.at({0, part});
    tensors_[embedding].tied = true;
    places_[{module, part}] = embedding;
    return;
  }
  places_[{module, part}] = tensors_.size();
  tensors_.push_back({module, part,
                      fmt::format("{}.{}", spec.name, kNames.at(static_cast<std::size_t>(part))),
                      shape, decays(spec, part)});
}

const TrainedTensor* TrainedTensors::find(ModuleId module, TensorPart part) const {
  const auto place = places_.find({module, part});
  return place == places_.end() ? nullptr : &tensors_[place->second];
}

Index TrainedTensors::value_count() const {
  Index count = 0;
  for (const TrainedTensor& tensor : tensors_) count += element_count(tensor.shape);
  return count;
}

Index TrainedTensors::parameter_count() const {
  Index count = 0;
  for (const TrainedTensor& tensor : tensors_) {
    if (!tensor.fixed) count += element_count(tensor.shape);
  }
  return count;
}

bool TrainedTensors::trains(ModuleId module) const {
  return std::ranges::any_of(kParts, [&](TensorPart part) { return trains(module, part); });
}

const SavedModule* TrainedTensors::saved(ModuleId module) const {
  if (adapter_ == nullptr) return nullptr;
  const auto found = std::ranges::find(adapter_->saved, module, &SavedModule::module);
  return found == adapter_->saved.end() ? nullptr : &*found;
}

bool TrainedTensors::ties_head() const {
  const auto replaced = [this](ModuleId id) {
    const SavedModule* module = saved(id);
    return module != nullptr && module->weight ? module : nullptr;
  };
  const SavedModule* embedding = replaced(0);
  const SavedModule* head = replaced(model_.modules().size() - 1);
  if (embedding == nullptr || head == nullptr) return embedding == head && model_.spec().tied_head;
  return embedding->trained == head->trained &&
         embedding->weight->bytes.data() == head->weight->bytes.data();
}

LazyTensor TrainedTensors::starting_values(const TrainedTensor& tensor) const {
  const bool is_weight = tensor.part == TensorPart::Weight;
  if (adapter_ == nullptr) {
    const LazyModule module = lazy_module(model_.tensors(tensor.module));
    return is_weight ? module.weight : *module.bias;
  }
  if (is_weight) return LazyTensor::of(*saved(tensor.module)->weight);
  if (tensor.part == TensorPart::Bias) return LazyTensor::of(*saved(tensor.module)->bias);
  const LoraPair& pair = *std::ranges::find(adapter_->pairs, tensor.module, &LoraPair::module);
  return LazyTensor::of(tensor.part == TensorPart::LoraA ? pair.a : pair.b);
}

AdapterData TrainedTensors::as_adapter(const TensorSource& values) const {
  AdapterData adapter = *adapter_;
  const auto store = std::make_shared<FactorStore>(adapter.storage);
  adapter.storage = store;
  const auto present = [&](ModuleId module, TensorPart part) {
    const LazyTensor tensor = values(*find(module, part));
    return tensor.stored ? *tensor.stored : store->keep(tensor);
  };
  for (LoraPair& pair : adapter.pairs) {
    pair.a = present(pair.module, TensorPart::LoraA);
    pair.b = present(pair.module, TensorPart::LoraB);
  }
  for (SavedModule& module : adapter.saved) {
    if (module.trained && module.weight) module.weight = present(module.module, TensorPart::Weight);
    if (module.trained && module.bias) module.bias = present(module.module, TensorPart::Bias);
  }
  return adapter;
}

std::vector<LazyModule> TrainedTensors::as_model(const TensorSource& values) const {
  std::vector<LazyModule> modules = lazy_modules(model_);
  for (const TrainedTensor& tensor : tensors_) {
    if (tensor.part == TensorPart::Bias) {
      modules[tensor.module].bias = values(tensor);
    } else {
      modules[tensor.module].weight = values(tensor);
    }
  }
  return modules;
}

}  // namespace graft
