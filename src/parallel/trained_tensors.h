#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "adapters/adapter.h"
#include "weights/lazy_module.h"

// The tensors that a run trains, whole, however they are spread over its ranks.
namespace graft {

enum class TensorPart : std::uint8_t { Weight, Bias, LoraA, LoraB };

struct TrainedTensor {
  ModuleId module = 0;
  TensorPart part = TensorPart::Weight;
  std::string name;
  Shape shape;
  /// Weight decay skips biases, norms, and what never gets a gradient.
  bool decays = false;
  /// It is the embedding's weight, and the head's too.
  bool tied = false;
  /// It is held and saved like the others, but gets no gradient: a B that selects tokens.
  bool fixed = false;
  /// The A beside such a B, which learns at kTokenRowRate times the rate.
  bool holds_token_rows = false;
};

/// Gives a tensor's values, or something else of its shape such as a moment.
using TensorSource = std::function<LazyTensor(const TrainedTensor&)>;

/// What trains of an adapter or, without one, all of a model. Both must outlive it.
class TrainedTensors {
 public:
  /// If `frozen`, nothing trains, and it only tells what the adapter replaces.
  TrainedTensors(const ModelWeights& model, const AdapterData* adapter, bool frozen = false);

  const ModelWeights& model() const { return model_; }
  const AdapterData* adapter() const { return adapter_; }
  std::span<const TrainedTensor> all() const { return tensors_; }
  Index value_count() const;
  /// Without the fixed tensors.
  Index parameter_count() const;

  /// Whether a module's part is among them, if only by a tie.
  bool trains(ModuleId module, TensorPart part) const { return find(module, part) != nullptr; }
  bool trains(ModuleId module) const;

  /// What the adapter holds in place of a module's tensors, or null.
  const SavedModule* saved(ModuleId module) const;
  /// Whether the head and the embedding have one weight, trained or not.
  bool ties_head() const;

  /// As the model or the adapter holds it.
  LazyTensor starting_values(const TrainedTensor& tensor) const;

  /// Both use the values in place where they can, so `values` must outlive them.
  AdapterData as_adapter(const TensorSource& values) const;
  std::vector<LazyModule> as_model(const TensorSource& values) const;

 private:
  void add(ModuleId module, TensorPart part, const Shape& shape);
  const TrainedTensor* find(ModuleId module, TensorPart part) const;

  const ModelWeights& model_;
  const AdapterData* adapter_;
  std::vector<TrainedTensor> tensors_;
  std::map<std::pair<ModuleId, TensorPart>, std::size_t> places_;
};

}  // namespace graft
