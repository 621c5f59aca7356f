#include <tuple>

#include "model/indexer.h"
#include "model/sublayer.h"
#include "ops/attention.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

// Queries, keys and values. A block that reuses another's has only the first.
std::array<Value, kMaxLinears> project(Pass& pass, const BlockContext& block,
                                       const AttentionSpec& spec, const Value& x) {
  if (spec.reuses_keys) return linear(pass, x, {&block[Role::Query]});
  if (spec.keys_as_values) {
    const auto both = linear(pass, x, {&block[Role::Query], &block[Role::Key]});
    return {both[0], both[1], second_view(pass, both[1])};
  }
  if (!spec.fused_projection) {
    return linear(pass, x, {&block[Role::Query], &block[Role::Key], &block[Role::Value]});
  }
  const Value all = linear(pass, x, {&block[Role::QueryKeyValue]})[0];
  const Index queries = spec.heads * spec.head_size;
  const Index keys = spec.num_kv_heads * spec.head_size;
  return {columns(pass, all, 0, queries), columns(pass, all, queries, keys),
          columns(pass, all, queries + keys, keys)};
}

// Queries or keys, made ready for their dot product. A norm is as wide as one head, or as all of
// them.
Value normalize_and_rotate(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                           Value heads, Role head_norm) {
  if (spec.qk_norm) heads = norm(pass, heads, block[head_norm], block.norm_settings());
  const Range own = head_norm == Role::QueryNorm ? Range{spec.first_head, spec.heads}
                                                 : Range{spec.first_kv_head, spec.num_kv_heads};
  heads = own_columns(pass, heads, {own.first * spec.head_size, own.count * spec.head_size});
  if (spec.rope >= 0) {
    rope(pass, heads,
         {block.rope_tables[spec.rope], spec.head_size, spec.interleaved, spec.rope_magnitude});
  }
  if (spec.unit_heads)
    heads = weightless_norm(pass, heads, spec.head_size, block.spec.norm.epsilon);
  return heads;
}

// The block that made them reads them back like any other, so that all gradients meet in one sum.
Value share_with_later_blocks(Pass& pass, const Value& own, Residual& shared) {
  if (own.data) write_residual(pass, own, shared);
  return view_residual(pass, shared, 0, shared.data.cols);
}

}  // namespace

void run_sublayer(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                  const Sublayer& place) {
  ensure(!spec.keys_as_values || spec.value_norm, "values that RoPE on the keys leaves alone");
  const auto projected = project(pass, block, spec, place.x);
  auto [q, k, v] = std::tuple(projected[0], projected[1], projected[2]);
  Value gate;
  if (spec.output_gate) {
    const auto parts = split_heads(pass, q, spec.heads, spec.head_size);
    q = parts[0];
    gate = parts[1];
  }
  q = normalize_and_rotate(pass, block, spec, q, Role::QueryNorm);
  if (const auto& [scale, period] = spec.temperature; scale != 0) {
    scale_by_position(pass, q, scale, period);
  }
  if (!spec.reuses_keys) {
    if (spec.value_norm) v = weightless_norm(pass, v, spec.head_size, block.spec.norm.epsilon);
    k = normalize_and_rotate(pass, block, spec, k, Role::KeyNorm);
  }
  const BlockKvCache* cache = block.cache(pass);
  if (spec.shared_slot >= 0 && cache == nullptr) {
    k = share_with_later_blocks(pass, k, place.state.shared.at(spec.shared_slot).keys);
    v = share_with_later_blocks(pass, v, place.state.shared.at(spec.shared_slot).values);
  }
  AttentionSettings settings{spec.head_size, spec.scale, spec.window,
                             spec.soft_cap,  cache,      spec.chunk};
  if (spec.sinks) settings.sinks = block[Role::AttentionSinks].weight;
  if (spec.indexer.heads > 0) settings.selection = select_keys(pass, block, spec, place.x.data);
  Value mixed = attend(pass, q, k, v, settings);
  if (spec.output_gate) mixed = activate(pass, Nonlinearity::Sigmoid, gate, mixed);
  add_output(pass, block, mixed, Role::AttentionOutput, place);
}

}  // namespace graft
