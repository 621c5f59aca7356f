#pragma once

#include "backend/experts.h"
#include "graft/moe.h"
#include "ops/ops.h"

namespace graft {

/// What a pass that trains asks of its routers.
struct RouterTraining {
  MoeCombineGradientStrategy strategy = MoeCombineGradientStrategy::Serial;
  /// The load-balancing loss's sums over all layers, each [spans, experts]. Absent for no such
  /// loss.
  Matrix counts;
  Matrix probabilities;
  /// As in BalanceGradient.
  float balance_scale = 0;
  /// False while blocks run again, since they are counted already.
  bool tallies = true;
};

/// A layer of routed experts.
struct Mixture {
  RoutingRule rule;
  ExpertGate gate;
  bool weights_input = false;
  const Module* gate_up = nullptr;
  const Module* down = nullptr;
  /// Optional.
  Matrix selection_bias;
  Parameter expert_scales;
  /// Null unless the pass trains.
  const RouterTraining* training = nullptr;
};

/// Both last as Pass::take's memory does.
Integers take_integers(Pass& pass, Index count);
ExpertRows dispatch(Pass& pass, Integers choices, const Matrix& weights, Index experts);

/// The weighted sum of the experts that each token's f32 `logits` choose.
Value mix_experts(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture);
/// Adds that to the residual stream.
void add_experts(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture,
                 Residual& residual);

/// Adds each row of `x`, times the sigmoid of its one f32 logit, to the residual stream.
void add_weighted(Pass& pass, const Value& x, const Value& logit, const RouterTraining* training,
                  Residual& residual);

}  // namespace graft
