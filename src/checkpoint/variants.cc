// A checkpoint's other forms.
#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "checkpoint/gguf_view.h"
#include "families/saved_layout.h"
#include "tensor/quantize.h"

namespace graft {
namespace {

bool may_be_quantized(const ModuleSpec& module) {
  // Each output of these decides much, and they are too small to save anything.
  constexpr std::array kSensitive = {
      Role::Router,     Role::SharedWeight,      Role::DeltaStrength,          Role::DeltaDecay,
      Role::DeltaRates, Role::MixerStreamsWrite, Role::FeedForwardStreamsWrite};
  return (module.kind == ModuleKind::Linear || module.kind == ModuleKind::Experts) &&
         module.block != kNoBlock && std::ranges::count(kSensitive, module.role) == 0;
}

// Quantises a module's float matrices, one at a time.
class ModuleQuantizer {
 public:
  ModuleQuantizer(CheckpointContents& model, ThreadPool& pool) : model_(model), pool_(pool) {}

  /// The type that they then have, or nothing if there are none.
  std::optional<DType> run(ModuleId id, DType wanted) {
    const ModuleSpec& module = model_.architecture.modules[id];
    ModuleTensors& tensors = model_.tensors[id];
    const std::span<const StoredTensor> weights = tensors.weights();
    const auto plain = std::ranges::find_if_not(weights, is_quantized, &StoredTensor::type);
    if (plain == weights.end()) return std::nullopt;
    // Experts are quantised as the linear layers that they would be if saved one by one.
    const bool turns =
        module.kind == ModuleKind::Experts && module.stored_transposed != tensors.form.transposed;
    const DType type = fitting_type(wanted, turns ? module.in : plain->row_length());
    if (!is_quantized(type)) return plain->type;
    if (tensors.parts.empty()) {
      release_pages(std::exchange(tensors.weight, quantized(tensors.weight, type)).bytes);
      return type;
    }
    // NF4's blocks run on from row to row.
    const bool halves = type == DType::NF4 && module.role == Role::ExpertGateUp &&
                        std::ssize(tensors.parts) == module.experts &&
                        !interleaves_gates(model_.architecture.spec, module);
    tensors.parts = quantized(tensors.parts, type, turns, halves ? 2 : 1);
    tensors.weight.type = tensors.parts.front().type;
    if (turns) {
      tensors.form.transposed = !tensors.form.transposed;
      std::swap(tensors.weight.shape[1], tensors.weight.shape[2]);
    }
    return type;
  }

 private:
  StoredTensor quantized(const StoredTensor& matrix, DType type) {
    if (is_quantized(matrix.type)) return matrix;
    const QuantizedTensor made = quantize(matrix, type, pool_);
    model_.storage.push_back(made.storage);
    return made.tensor;
  }

  std::vector<StoredTensor> quantized(std::span<const StoredTensor> parts, DType type, bool turns,
                                      Index pieces) {
    std::vector<StoredTensor> result;
    for (const StoredTensor& part : parts) {
      const std::vector<float> turned =
          turns ? LazyTensor::of(part).transposed().to_f32() : std::vector<float>();
      const StoredTensor matrix =
          turns ? StoredTensor::of(turned, {part.row_length(), part.row_count()}) : part;
      const Index rows = matrix.row_count() / pieces;
      for (Index piece = 0; piece < pieces; ++piece) {
        result.push_back(quantized(matrix.row_range(piece * rows, rows), type));
      }
      release_pages(part.bytes);
    }
    return result;
  }

  CheckpointContents& model_;
  ThreadPool& pool_;
};

}  // namespace

Checkpoint Checkpoint::quantized(DType type, ThreadPool& pool, Reporter& reporter) const {
  Checkpoint result = *this;
  ModuleQuantizer quantizer(result.contents_, pool);
  std::map<DType, int> counts;
  for (ModuleId id = 0; id < modules().size(); ++id) {
    if (!may_be_quantized(modules()[id])) continue;
    try {
      const std::optional<DType> held = quantizer.run(id, type);
      if (!held) continue;
      ++counts[*held];
    } catch (const InputError& error) {
      fail_input("{}: tensor '{}': {}", path().string(), modules()[id].weight_name(), error.what());
    }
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
    StoredTensor& weight = result.contents_.tensors[id].weight;
    if (std::optional<std::vector<float>> values = rounded_by_converter(weight, places[id])) {
      weight = result.contents_.keep(std::move(*values), weight.shape);
    }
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
  for (ModuleId id = 0; id < modules().size(); ++id) {
    ModuleTensors& tensors = result.contents_.tensors[id];
    if (!tensors.form.transposed && !tensors.form.outputs && !tensors.form.inputs) continue;
    const LazyModule module = lazy_module(tensors);
    tensors = {result.contents_.keep(module.weight.to_f32(), module.weight.shape)};
    if (modules()[id].kind == ModuleKind::Experts) tensors = split_experts(tensors.weight);
    if (module.bias)
      tensors.bias = result.contents_.keep(module.bias->to_f32(), module.bias->shape);
  }
  if (gguf() != nullptr) result.contents_.architecture = read_architecture(config());
  return result;
}

}  // namespace graft
