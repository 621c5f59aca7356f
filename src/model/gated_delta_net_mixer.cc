#include "model/sublayer.h"
#include "ops/recurrence.h"

namespace graft {
namespace {

struct Projections {
  /// All queries, then keys, then values.
  Value channels;
  Value gate;
  Value strength;
  Value decay;
};

Projections project(Pass& pass, const BlockContext& block, const GatedDeltaNetSpec& spec,
                    const Value& x) {
  if (!spec.fused_projections) {
    const auto all = linear(pass, x,
                            {&block[Role::DeltaInput], &block[Role::DeltaGate],
                             &block[Role::DeltaStrength], &block[Role::DeltaDecay]});
    return {all[0], all[1], all[2], all[3]};
  }
  const auto both = linear(pass, x, {&block[Role::DeltaInput], &block[Role::DeltaRates]});
  const Index heads = spec.value_heads / spec.num_k_heads;
  const Index values = heads * spec.value_size;
  const Value input =
      spec.grouped_input
          ? ungroup_columns(pass, both[0], {spec.key_size, spec.key_size, values, values})
          : both[0];
  const Value rates = ungroup_columns(pass, both[1], {heads, heads});
  return {columns(pass, input, 0, spec.channels()),
          columns(pass, input, spec.channels(), spec.values()),
          columns(pass, rates, 0, spec.value_heads),
          columns(pass, rates, spec.value_heads, spec.value_heads)};
}

}  // namespace

void run_sublayer(Pass& pass, const BlockContext& block, const GatedDeltaNetSpec& spec,
                  const Sublayer& place) {
  const BlockKvCache cache = block.cache(pass) != nullptr ? *block.cache(pass) : BlockKvCache{};
  const Projections projected = project(pass, block, spec, place.x);
  const Value mixed = convolve(pass, projected.channels, block[Role::DeltaConvolution],
                               {.function = spec.function, .past_inputs = cache.mixer_inputs});
  const Value recalled = delta_rule(pass,
                                    {.q = columns(pass, mixed, 0, spec.keys()),
                                     .k = columns(pass, mixed, spec.keys(), spec.keys()),
                                     .v = columns(pass, mixed, 2 * spec.keys(), spec.values()),
                                     .strength = projected.strength,
                                     .decay = projected.decay,
                                     .decay_log = block[Role::DeltaDecayLog].weight,
                                     .decay_bias = block[Role::DeltaDecayBias].weight},
                                    {spec.key_size, spec.tiled_heads, cache.memory});
  const Value normalized = norm(pass, recalled, block[Role::DeltaNorm], {block.spec.norm.epsilon});
  add_output(pass, block, activate(pass, spec.gate_function, projected.gate, normalized),
             Role::DeltaOutput, place);
}

}  // namespace graft
