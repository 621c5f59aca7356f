#include "model/sublayer.h"

namespace graft {
namespace {

// The activation's input and, if it is gated, its factor.
std::array<Value, kMaxLinears> project(Pass& pass, const BlockContext& block,
                                       const DenseFeedForwardSpec& spec, const Value& x) {
  if (!spec.gated) return linear(pass, x, {&block[Role::Up]});
  if (!spec.fused_projection) return linear(pass, x, {&block[Role::Gate], &block[Role::Up]});
  const Value both = linear(pass, x, {&block[Role::GateUp]})[0];
  return {columns(pass, both, 0, spec.width), columns(pass, both, spec.width, spec.width)};
}

}  // namespace

Value widen(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
            const Value& x) {
  const auto wide = project(pass, block, spec, x);
  return activate(pass, spec.function, wide[0], wide[1]);
}

void run_sublayer(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
                  const Sublayer& place) {
  add_output(pass, block, widen(pass, block, spec, place.x), Role::Down, place);
}

}  // namespace graft
