#pragma once

#include <array>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "families/module.h"
#include "formats/lazy_tensor.h"

namespace graft {

/// The shapes of a LoraPair's factors.
Shape shape_of_a(const ModuleSpec& module, Index rank);
Shape shape_of_b(const ModuleSpec& module, Index rank);

/// Whether PEFT reaches it only through `target_parameters`.
inline bool is_parameter(const ModuleSpec& module) {
  return module.kind == ModuleKind::Experts || module.is_custom;
}

StoredTensor reshaped(StoredTensor tensor, Shape shape);

/// A float tensor of three axes, with its axis `axes[i]` as axis i. The result takes `shape`, which
/// may join axes.
LazyTensor permuted(const StoredTensor& tensor, std::array<std::size_t, 3> axes, Shape shape);

/// Owns the factors that cannot be used where they lie, beside whatever holds the others.
class FactorStore {
 public:
  explicit FactorStore(std::shared_ptr<const void> others = {}) : others_(std::move(others)) {}

  /// Both throw InputError if memory is short.
  std::span<float> zeros(Index count);
  StoredTensor keep(const LazyTensor& tensor);

 private:
  std::shared_ptr<const void> others_;
  std::deque<std::vector<float>> copies_;
};

/// A pair for some of a module's outputs, of one expert if it has experts.
struct PairPart {
  Index expert = 0;
  /// Parts of different slots get columns of their own in B.
  std::size_t slot = 0;
  /// Which outputs B's rows are: `first`, `first + 1` and so on.
  Index first = 0;
  StoredTensor a;
  StoredTensor b;
  double scale = 0;
};

struct JoinedPair {
  StoredTensor a;
  StoredTensor b;
  double scale = 0;
};

/// One pair with the same effect: the parts' A one below the other, and their B on a diagonal.
/// What no part covers is zero.
JoinedPair join_parts(std::span<const PairPart> parts, const ModuleSpec& module,
                      FactorStore& store);

}  // namespace graft
