#include "model/stage_link.h"

namespace graft {
namespace {

template <class Move>
void for_streams(const BlockState& state, Matrix Residual::*part, const Move& move) {
  move(state.hidden.*part);
  move(state.per_layer_inputs.*part);
  for (const SharedKeys& shared : state.shared) {
    move(shared.keys.*part);
    move(shared.values.*part);
  }
}

template <class Move>
void for_state(const BlockState& state, const RouterTraining* routers, const Move& move) {
  for_streams(state, &Residual::data, move);
  if (routers == nullptr) return;
  move(routers->counts);
  move(routers->probabilities);
}

template <class Move>
void for_gradient(const BlockState& state, const RouterTraining& routers, const Move& move) {
  for_streams(state, &Residual::gradient, move);
  move(routers.counts);
}

std::span<std::byte> bytes_of(const Matrix& dense) {
  return {dense.data, static_cast<std::size_t>(float_bytes(dense.type, dense.size()))};
}

}  // namespace

void StageLink::send(Pass& pass, const Matrix& values, int distance) {
  const RankGroup& stages = pass.peers->stages;
  if (!values || !pass.computes()) return;
  tickets_.push_back(stages.device->send(bytes_of(values), stages.rank + distance));
}

void StageLink::receive(Pass& pass, const Matrix& values, int distance) {
  const RankGroup& stages = pass.peers->stages;
  if (!values) return;
  pass.peers->traffic.stages += std::ssize(bytes_of(values));
  if (!pass.computes()) return;
  tickets_.push_back(stages.device->receive(bytes_of(values), stages.rank + distance));
}

void StageLink::end_receiving(Pass& pass) {
  if (!pass.computes()) return;
  pass.peers->stages.device->end_exchange();
  finish(pass.peers->stages);
}

void StageLink::receive_state(Pass& pass, const BlockState& state, const RouterTraining* routers) {
  for_state(state, routers, [&](const Matrix& values) { receive(pass, values, -1); });
  end_receiving(pass);
}

void StageLink::send_state(Pass& pass, const BlockState& state, const RouterTraining* routers,
                           bool gradient_follows) {
  // Meanwhile the next stage sends that gradient, so neither transfer can wait for the other.
  if (gradient_follows && pass.computes()) pass.peers->stages.device->begin_exchange();
  for_state(state, routers, [&](const Matrix& values) { send(pass, values, 1); });
}

void StageLink::receive_gradient(Pass& pass, const BlockState& state,
                                 const RouterTraining& routers) {
  for_gradient(state, routers, [&](const Matrix& values) { receive(pass, values, 1); });
  end_receiving(pass);
}

void StageLink::send_gradient(Pass& pass, const BlockState& state, const RouterTraining& routers) {
  for_gradient(state, routers, [&](const Matrix& values) { send(pass, values, -1); });
}

void StageLink::finish(const RankGroup& stages) {
  for (const Ticket ticket : tickets_) stages.device->wait(ticket);
  tickets_.clear();
}

}  // namespace graft
