#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "adapters/factors.h"
#include "families/architecture.h"

// PEFT keeps all experts' factors in two matrices: lora_A is [experts * rank, x], and lora_B is
// [y, rank * experts] with the expert changing fastest. Which of a layer's widths x and y are
// depends on the release and the model.
namespace graft {

enum class FactorLayout : std::uint8_t {
  /// lora_A reads the inputs, as on a linear layer.
  Straight,
  /// lora_A is the transpose of B, and lora_B of A.
  Crossed,
};

/// The first release with the layout that Graft writes.
inline constexpr const char* kWrittenPeftVersion = "0.19.1";

/// What the PEFT of this `peft_version`, empty if missing, does on transformers 5. Nothing for a
/// version that is malformed, or from between two releases that differ.
std::optional<FactorLayout> layout_of_version(std::string_view version, const ModuleSpec& module,
                                              const Architecture& model);

/// lora_A's and lora_B's.
std::pair<Shape, Shape> peft_shapes(const ModuleSpec& module, Index rank, FactorLayout layout);

/// A LoraPair's factors from tensors of those shapes, and back.
std::pair<StoredTensor, StoredTensor> from_peft_layout(const StoredTensor& lora_a,
                                                       const StoredTensor& lora_b, Index experts,
                                                       FactorLayout layout, FactorStore& store);
std::pair<LazyTensor, LazyTensor> in_peft_layout(const StoredTensor& a, const StoredTensor& b,
                                                 FactorLayout layout);

}  // namespace graft
