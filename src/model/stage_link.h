#pragma once

#include <vector>

#include "model/block.h"
#include "ops/experts.h"

namespace graft {

/// Carries a micro-batch's state to the next stage of a pipeline, and its gradient to the one
/// before. The balancing loss's sums go along, since they run over all layers. A receive waits; a
/// send does not.
class StageLink {
 public:
  void receive_state(Pass& pass, const BlockState& state, const RouterTraining* routers);
  /// If an earlier micro-batch's `gradient_follows`, they travel together.
  void send_state(Pass& pass, const BlockState& state, const RouterTraining* routers,
                  bool gradient_follows);
  void receive_gradient(Pass& pass, const BlockState& state, const RouterTraining& routers);
  void send_gradient(Pass& pass, const BlockState& state, const RouterTraining& routers);

  /// Waits until what was sent may be overwritten.
  void finish(const RankGroup& stages);

 private:
  void send(Pass& pass, const Matrix& values, int distance);
  void receive(Pass& pass, const Matrix& values, int distance);
  void end_receiving(Pass& pass);

  std::vector<Ticket> tickets_;
};

}  // namespace graft
