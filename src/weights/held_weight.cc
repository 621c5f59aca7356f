#include "weights/held_weight.h"

#include <algorithm>
#include <array>
#include <map>

#include "families/saved_layout.h"
#include "formats/lazy_tensor.h"
#include "platform/error.h"

namespace graft {

QuantizedTensor HeldMatrix::take(Range wanted, ThreadPool& pool) const {
  const Index first = rows.first + wanted.first;
  if (is_as_stored()) return {source.row_range(first, wanted.count)};
  if (!turned) return quantize(source.row_range(first, wanted.count), type, pool);
  const std::vector<float> values =
      LazyTensor::of(source).transposed().row_range(first, wanted.count).to_f32();
  return quantize(StoredTensor::of(values, {wanted.count, cols()}), type, pool);
}

std::optional<DType> quantized_type(Quantize choice) {
  if (choice == Quantize::None) return std::nullopt;
  if (choice == Quantize::NF4) return DType::NF4;
  return choice == Quantize::Q8_0 ? DType::Q8_0 : DType::Q4_K;
}

bool stays_float(const ModuleSpec& module) {
  // Each output of these decides much, and they are too small to save anything.
  constexpr std::array kSensitive = {
      Role::Router,     Role::SharedWeight,      Role::DeltaStrength,          Role::DeltaDecay,
      Role::DeltaRates, Role::MixerStreamsWrite, Role::FeedForwardStreamsWrite};
  return (module.kind != ModuleKind::Linear && module.kind != ModuleKind::Experts) ||
         module.block == kNoBlock || std::ranges::count(kSensitive, module.role) > 0;
}

HeldWeight hold_weight(const ModelSpec& spec, const ModuleSpec& module,
                       const ModuleTensors& tensors, std::optional<DType> quantized) {
  const std::span<const StoredTensor> stored = tensors.weights();
  HeldWeight held{.transposed = tensors.form.transposed};
  for (const StoredTensor& part : stored) {
    held.parts.push_back({part, false, {0, part.row_count()}, part.type});
  }
  const auto plain = std::ranges::find_if_not(stored, is_quantized, &StoredTensor::type);
  if (!quantized || stays_float(module) || plain == stored.end()) return held;

  // Experts are quantised as the linear layers that they would be if saved one by one.
  const bool turns =
      module.kind == ModuleKind::Experts && module.stored_transposed != tensors.form.transposed;
  const DType type = fitting_type(*quantized, turns ? module.in : plain->row_length());
  held.result = is_quantized(type) ? type : plain->type;
  if (!is_quantized(type)) return held;
  // NF4's blocks run on from row to row.
  const bool halves = type == DType::NF4 && module.role == Role::ExpertGateUp &&
                      std::ssize(stored) == module.experts && !interleaves_gates(spec, module);
  const Index pieces = halves ? 2 : 1;
  held.transposed = held.transposed != turns;
  held.parts.clear();
  for (const StoredTensor& part : stored) {
    const Index rows = (turns ? part.row_length() : part.row_count()) / pieces;
    const DType own = is_quantized(part.type) && !turns ? part.type : type;
    for (Index piece = 0; piece < pieces; ++piece) {
      held.parts.push_back({part, turns, {piece * rows, rows}, own});
    }
  }
  return held;
}

void warn_of_quantizing(const ModelWeights& model, DType type, Reporter& reporter) {
  std::map<DType, int> counts;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    const HeldWeight held = hold_weight(model.spec(), model.modules()[id], model.tensors(id), type);
    if (held.result) ++counts[*held.result];
  }
  if (counts.empty()) {
    reporter.warning(
        spell_options("@quantize has no effect, since the model is quantised already"));
  }
  for (const auto& [other, count] : counts) {
    if (other == type) continue;
    reporter.warning(
        fmt::format("{} weights are held as {}, since their rows are not whole {} blocks", count,
                    dtype_name(other), dtype_name(type)));
  }
}

void naming_module(const ModelWeights& model, ModuleId id, FunctionRef<void()> work) try {
  work();
} catch (const InputError& error) {
  fail_input("{}: tensor '{}': {}", model.path().string(), model.modules()[id].weight_name(),
             error.what());
}

}  // namespace graft
