#include "ops/experts.h"

#include <cmath>

#include "model/sublayer.h"
#include "ops/hyper_connections.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

Mixture mixture_of(const BlockContext& block, const ExpertsSpec& spec) {
  return {
      .rule = spec.routing,
      .gate = spec.gate,
      .weights_input = spec.weights_input,
      .gate_up = &block[Role::ExpertGateUp],
      .down = &block[Role::ExpertDown],
      .selection_bias = spec.selection_bias ? block[Role::SelectionBias].weight.value : Matrix{},
      .expert_scales = spec.dense ? block[Role::ExpertScales].weight : Parameter{},
      .training = block.routers};
}

void add_shared_expert(Pass& pass, const BlockContext& block, const ExpertsSpec& spec,
                       const Value& x, Residual& sum) {
  Value logit;
  if (spec.shared_weight) logit = linear_f32(pass, second_view(pass, x), block[Role::SharedWeight]);
  const auto wide = linear(pass, x, {&block[Role::SharedGate], &block[Role::SharedUp]});
  const Value gated = activate(pass, spec.gate.function, wide[0], wide[1]);
  if (spec.shared_weight) {
    add_weighted(pass, linear(pass, gated, {&block[Role::SharedDown]})[0], logit, block.routers,
                 sum);
  } else {
    add_linear(pass, gated, block[Role::SharedDown], sum);
  }
}

void run_beside_dense(Pass& pass, const BlockContext& block, const ExpertsSpec& spec,
                      const DenseFeedForwardSpec& dense_spec, const Sublayer& place) {
  const NormSettings settings = block.norm_settings();
  const Residual& hidden = place.state.hidden;
  const auto input = [&](Role role, const NormSettings& own) {
    return enter_shards(pass, norm(pass, hidden, block[role], own));
  };
  const Value dense = sum_partials(
      pass, linear(pass, widen(pass, block, dense_spec, place.x), {&block[Role::Down]})[0]);

  const Value logits =
      linear_f32(pass, input(Role::RouterNorm, {settings.epsilon}), block[Role::Router]);
  scale(pass, logits, static_cast<float>(1 / std::sqrt(block.spec.hidden)));
  const Value mixed = sum_partials(
      pass, mix_experts(pass, input(Role::ExpertsNorm, settings), logits, mixture_of(block, spec)));

  const Value left = norm(pass, dense, block[Role::DenseOutputNorm], settings);
  const Value right = norm(pass, mixed, block[Role::ExpertsOutputNorm], settings);
  add_norm(pass, add(pass, left, right), block[place.output_norm], settings, place.sum);
}

}  // namespace

void run_sublayer(Pass& pass, const BlockContext& block, const ExpertsSpec& spec,
                  const Sublayer& place) {
  ensure(spec.dense.has_value() == block.spec.blocks[block.index].output_norms,
         "output norms on experts that are beside a dense feed-forward, and on no others");
  if (spec.dense) return run_beside_dense(pass, block, spec, *spec.dense, place);
  if (spec.shared_width > 0) {
    add_shared_expert(pass, block, spec, second_view(pass, place.x), place.sum);
  }
  const Value logits = linear_f32(pass, second_view(pass, place.x), block[Role::Router]);
  add_experts(pass, place.x, logits, mixture_of(block, spec), place.sum);
}

}  // namespace graft
