#include "model/block.h"

#include <cmath>
#include <numbers>

namespace graft {
namespace {

// Ends a sublayer: its last linear layer, any norm after that, and the sum into the stream.
void add_output(Pass& pass, const BlockContext& block, const Value& x, Role output,
                Role output_norm, Stream& hidden) {
  if (!block.spec.blocks[block.index].output_norms) {
    add_linear(pass, x, block[output], hidden);
    return;
  }
  add_norm(pass, linear(pass, x, {&block[output]})[0], block[output_norm], block.norm_settings(),
           hidden);
}

// Queries, keys and values. A block that reuses another's has only the first.
std::array<Value, 3> project(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                             const Value& x) {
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
  const Index keys = spec.key_heads * spec.head_size;
  return {columns(pass, all, 0, queries), columns(pass, all, queries, keys),
          columns(pass, all, queries + keys, keys)};
}

// Queries or keys, made ready for their product.
Value normalize_and_turn(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                         Value heads, Role head_norm) {
  if (spec.head_norms) heads = norm(pass, heads, block[head_norm], block.norm_settings());
  if (spec.rope >= 0) {
    rope(pass, heads,
         {block.rope_tables[spec.rope], spec.head_size, spec.neighbour_pairs, spec.rope_magnitude});
  }
  return heads;
}

// The block that made them reads them back like any other, so that all gradients meet in one sum.
Value share(Pass& pass, const Value& own, Stream& shared) {
  if (own.data) write_stream(pass, own, shared);
  return view_stream(pass, shared, 0, shared.data.cols);
}

void run_sublayer(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                  BlockState& state) {
  ensure(!spec.keys_as_values || spec.value_norm, "values that RoPE on the keys leaves alone");
  const Value x = norm(pass, state.hidden, block[Role::MixerNorm], block.norm_settings());
  auto [q, k, v] = project(pass, block, spec, x);
  q = normalize_and_turn(pass, block, spec, q, Role::QueryNorm);
  if (!spec.reuses_keys) {
    if (spec.value_norm) v = weightless_norm(pass, v, spec.head_size, block.spec.norm.epsilon);
    k = normalize_and_turn(pass, block, spec, k, Role::KeyNorm);
  }
  const KeyValueCache* cache = pass.batch.cache.empty() ? nullptr : &pass.batch.cache[block.index];
  if (spec.shared_slot >= 0 && cache == nullptr) {
    k = share(pass, k, state.shared.at(spec.shared_slot).keys);
    v = share(pass, v, state.shared.at(spec.shared_slot).values);
  }
  const Value mixed =
      attend(pass, q, k, v, {spec.head_size, spec.scale, spec.window, spec.soft_cap, cache});
  add_output(pass, block, mixed, Role::AttentionOutput, Role::MixerOutputNorm, state.hidden);
}

// The activation's input and, if it is gated, its factor.
std::array<Value, kMaxLinears> project(Pass& pass, const BlockContext& block,
                                       const DenseFeedForwardSpec& spec, const Value& x) {
  if (!spec.gated) return linear(pass, x, {&block[Role::Up]});
  if (!spec.fused_projection) return linear(pass, x, {&block[Role::Gate], &block[Role::Up]});
  const Value both = linear(pass, x, {&block[Role::GateUp]})[0];
  return {columns(pass, both, 0, spec.width), columns(pass, both, spec.width, spec.width)};
}

void run_sublayer(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
                  BlockState& state) {
  const Value x = norm(pass, state.hidden, block[Role::FeedForwardNorm], block.norm_settings());
  const auto wide = project(pass, block, spec, x);
  add_output(pass, block, activate(pass, spec.function, wide[0], wide[1]), Role::Down,
             Role::FeedForwardOutputNorm, state.hidden);
}

void run_sublayer(Pass& pass, const BlockContext& block, const PerLayerInputSpec& spec,
                  BlockState& state) {
  const Value gate = linear(pass, copy_stream(pass, state.hidden), {&block[Role::PerLayerGate]})[0];
  const Value input =
      view_stream(pass, state.per_layer_inputs, block.index * spec.width, spec.width);
  const Value gated = activate(pass, spec.function, gate, input);
  add_norm(pass, linear(pass, gated, {&block[Role::PerLayerOutput]})[0],
           block[Role::PerLayerOutputNorm], block.norm_settings(), state.hidden);
}

// A look-up of the token and a projection of its embedding, both of about unit size, in equal
// parts.
void embed_per_layer_inputs(Pass& pass, const BlockContext& outer, BlockState& state) {
  const auto scale = static_cast<float>(std::sqrt(outer.spec.per_layer_input.width));
  embed(pass, outer[Role::PerLayerEmbedding], pass.batch.tokens, scale, state.per_layer_inputs,
        false);
  const SublayerScope scope(pass);
  const Value projected =
      linear(pass, copy_stream(pass, state.hidden), {&outer[Role::PerLayerProjection]})[0];
  // The projection is to be divided by sqrt(hidden), which to the norm only makes epsilon larger.
  NormSettings settings = outer.norm_settings();
  settings.epsilon *= static_cast<float>(outer.spec.hidden);
  add_norm(pass, projected, outer[Role::PerLayerProjectionNorm], settings, state.per_layer_inputs);
  scale_stream(pass, state.per_layer_inputs, std::numbers::sqrt2_v<float> / 2);
}

// The attention of a block that leaves its keys for later ones, or null.
const AttentionSpec* sharing_attention(const BlockSpec& block) {
  const auto* mixer = std::get_if<AttentionSpec>(&block.mixer);
  return mixer != nullptr && mixer->shared_slot >= 0 && !mixer->reuses_keys ? mixer : nullptr;
}

}  // namespace

BlockState BlockState::make(Pass& pass, const ModelSpec& spec) {
  BlockState state{.hidden = make_stream(pass, DType::F32, spec.hidden)};
  if (const Index width = spec.per_layer_input.width; width > 0) {
    state.per_layer_inputs = make_stream(pass, DType::F32, width * std::ssize(spec.blocks));
  }
  if (!pass.batch.cache.empty()) return state;
  for (const BlockSpec& block : spec.blocks) {
    const AttentionSpec* mixer = sharing_attention(block);
    if (mixer == nullptr) continue;
    SharedKeys& slot = state.shared.at(mixer->shared_slot);
    ensure(!slot.keys.data, "one block to fill each slot of shared keys");
    slot.keys = make_stream(pass, pass.compute, mixer->key_heads * mixer->head_size);
    slot.values = make_stream(pass, pass.compute, slot.keys.data.cols);
  }
  return state;
}

BlockState BlockState::checkpoint(Pass& pass) const {
  BlockState copy = *this;
  copy.hidden.data = pass.saved.take(DType::F32, hidden.data.rows, hidden.data.cols);
  pass.run(Copy{.from = hidden.data, .to = copy.hidden.data});
  return copy;
}

void BlockState::expect_gradient(const BlockSpec& block) {
  hidden.needs_gradient = true;
  if (const AttentionSpec* mixer = sharing_attention(block)) {
    SharedKeys& slot = shared.at(mixer->shared_slot);
    slot.keys.needs_gradient = slot.values.needs_gradient = true;
  }
}

void embed_inputs(Pass& pass, const BlockContext& outer, BlockState& state) {
  const ModelSpec& spec = outer.spec;
  embed(pass, outer[Role::Embedding], pass.batch.tokens, spec.embedding_scale, state.hidden, false);
  if (spec.learned_positions) {
    embed(pass, outer[Role::PositionEmbedding], pass.batch.positions, 1, state.hidden, true);
  }
  if (spec.per_layer_input.width > 0) embed_per_layer_inputs(pass, outer, state);
}

void run_block(Pass& pass, const BlockContext& block, BlockState& state) {
  const BlockSpec& spec = block.spec.blocks[block.index];
  const auto run = [&](const auto& sublayer) {
    const SublayerScope scope(pass);
    run_sublayer(pass, block, sublayer, state);
  };
  std::visit(run, spec.mixer);
  std::visit(run, spec.feed_forward);
  if (block.spec.per_layer_input.width > 0) run(block.spec.per_layer_input);
  if (spec.scales_stream) {
    scale_stream(pass, state.hidden, pass.read_factor(block[Role::StreamScale].weight.value));
  }
}

}  // namespace graft
