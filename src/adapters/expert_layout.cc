#include "adapters/expert_layout.h"

#include <array>
#include <charconv>

#include "families/saved_layout.h"

namespace graft {
namespace {

using Release = std::array<int, 3>;

constexpr Release kLastUnswapped = {0, 18, 1};
constexpr Release kSwappedIfTransposed = {0, 19, 0};
constexpr Release kSwappedUnlessTransposed = {0, 19, 1};

// Unless PEFT swaps them, lora_A runs along the weight's middle axis and lora_B along its last.
FactorLayout layout_of_release(Release release, const ModuleSpec& module,
                               const Architecture& model) {
  const bool transposed = declares_transposed_experts(model);
  const bool swapped =
      release >= kSwappedUnlessTransposed ? !transposed : release > kLastUnswapped && transposed;
  return swapped == module.stored_transposed ? FactorLayout::Crossed : FactorLayout::Straight;
}

// Takes "0.19.1" off the front.
std::optional<Release> take_release(std::string_view& text) {
  Release release{};
  for (int& number : release) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc()) return {};
    text.remove_prefix(end - text.data());
    if (text.starts_with('.')) text.remove_prefix(1);
  }
  return release;
}

}  // namespace

std::optional<FactorLayout> layout_of_version(std::string_view version, const ModuleSpec& module,
                                              const Architecture& model) {
  if (version.empty()) return layout_of_release(kLastUnswapped, module, model);
  const std::optional<Release> release = take_release(version);
  if (!release) return {};
  const FactorLayout layout = layout_of_release(*release, module, model);
  if (!version.starts_with("dev") || *release > kSwappedUnlessTransposed) return layout;
  // A development version may be from before or after the change that its release brought.
  const Release before = *release > kSwappedIfTransposed ? kSwappedIfTransposed : kLastUnswapped;
  if (layout_of_release(before, module, model) != layout) return {};
  return layout;
}

std::pair<Shape, Shape> peft_shapes(const ModuleSpec& module, Index rank, FactorLayout layout) {
  const bool straight = layout == FactorLayout::Straight;
  return {{module.experts * rank, straight ? module.in : module.out},
          {straight ? module.out : module.in, module.experts * rank}};
}

std::pair<StoredTensor, StoredTensor> from_peft_layout(const StoredTensor& lora_a,
                                                       const StoredTensor& lora_b, Index experts,
                                                       FactorLayout layout, FactorStore& store) {
  const Index rank = lora_a.shape[0] / experts;
  const Index x = lora_a.shape[1];
  const Index y = lora_b.shape[0];
  const StoredTensor first = reshaped(lora_a, {experts, rank, x});
  const StoredTensor second = reshaped(lora_b, {y, rank, experts});
  if (layout == FactorLayout::Straight) {
    return {first, store.keep(permuted(second, {2, 0, 1}, {experts, y, rank}))};
  }
  return {store.keep(permuted(second, {2, 1, 0}, {experts, rank, y})),
          store.keep(permuted(first, {0, 2, 1}, {experts, x, rank}))};
}

std::pair<LazyTensor, LazyTensor> in_peft_layout(const StoredTensor& a, const StoredTensor& b,
                                                 FactorLayout layout) {
  const Index ranks = a.shape[0] * a.shape[1];
  const Index in = a.shape[2];
  const Index out = b.shape[1];
  if (layout == FactorLayout::Straight) {
    return {LazyTensor::of(reshaped(a, {ranks, in})), permuted(b, {1, 2, 0}, {out, ranks})};
  }
  return {permuted(b, {0, 2, 1}, {ranks, out}), permuted(a, {2, 1, 0}, {in, ranks})};
}

}  // namespace graft
