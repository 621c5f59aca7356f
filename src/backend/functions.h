#pragma once

// The mathematics that a model's description shares with the operations.

#include <cstdint>

#include "tensor/matrix.h"

namespace graft {

/// Fingerprints hash the numbers, so new ones go last.
enum class Nonlinearity : std::uint8_t { Silu, GeluTanh, SoftCap, Sigmoid };

/// How a token's logits pick and weight its experts. Ties go to the lower index.
struct RoutingRule {
  enum class Scores : std::uint8_t { Softmax, Sigmoid };
  enum class GroupScore : std::uint8_t { Maximum, TopTwoSum };

  Index experts = 0;
  /// For each token.
  Index chosen = 0;
  Scores scores = Scores::Softmax;
  /// The experts lie in this many equal runs, of which only the best `chosen_groups` are open.
  Index groups = 1;
  Index chosen_groups = 1;
  GroupScore group_score = GroupScore::Maximum;
  /// The chosen scores are divided by their sum.
  bool renormalize = false;
  /// Multiplies the weights last.
  float scale = 1;
};

/// How an expert joins the gate and up columns of its first layer: f(gate) * up.
struct ExpertGate {
  Nonlinearity function = Nonlinearity::Silu;
  /// The two take turns, gate first. Otherwise each has a half.
  bool interleaved = false;
  /// If not 0: g * sigmoid(sharpness * g) * (u + 1), with g = min(gate, limit) and u = up clamped
  /// to the limit on both sides.
  float limit = 0;
  float sharpness = 1;
};

}  // namespace graft
