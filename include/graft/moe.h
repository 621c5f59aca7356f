#pragma once

namespace graft {

/// The order of the sum in each routing weight's gradient, dot(dY[token], expert_output[token,
/// slot]). The experts' own gradients do not depend on it. A backend that cannot keep an order
/// throws Error, and never takes the other.
enum class MoeCombineGradientStrategy {
  /// One chain of f32 fused multiply-adds over ascending columns: the same bits on every machine.
  Serial,
  /// Lane l of 32 chains columns l, l + 32, ... Then lanes 16 apart are added, then 8, 4, 2 and 1
  /// apart, as a GPU's warp does it.
  Plane,
};

}  // namespace graft
