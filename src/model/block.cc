#include "model/block.h"

#include <cmath>
#include <numbers>

#include "model/sublayer.h"

namespace graft {
namespace {

void add_per_layer_input(Pass& pass, const BlockContext& block, BlockState& state) {
  const SublayerScope scope(pass);
  const PerLayerInputSpec& spec = block.spec.per_layer_input;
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

void add_output(Pass& pass, const BlockContext& block, const Value& x, Role output,
                const Sublayer& place) {
  if (!block.spec.blocks[block.index].output_norms) {
    add_linear(pass, x, block[output], place.sum);
    return;
  }
  add_norm(pass, linear(pass, x, {&block[output]})[0], block[place.output_norm],
           block.norm_settings(), place.sum);
}

Value head_input(Pass& pass, const BlockContext& outer, const BlockState& state) {
  return norm(pass, select_outputs(pass, state.hidden), outer[Role::FinalNorm],
              outer.norm_settings());
}

void run_block(Pass& pass, const BlockContext& block, BlockState& state) {
  const BlockSpec& spec = block.spec.blocks[block.index];
  const auto run = [&](const auto& choice, Role input_norm, Role output_norm) {
    const SublayerScope scope(pass);
    const Sublayer place{norm(pass, state.hidden, block[input_norm], block.norm_settings()),
                         state.hidden, output_norm, state};
    std::visit([&](const auto& sublayer) { run_sublayer(pass, block, sublayer, place); }, choice);
  };
  run(spec.mixer, Role::MixerNorm, Role::MixerOutputNorm);
  run(spec.feed_forward, Role::FeedForwardNorm, Role::FeedForwardOutputNorm);
  if (block.spec.per_layer_input.width > 0) add_per_layer_input(pass, block, state);
  if (spec.scales_stream) {
    scale_stream(pass, state.hidden, pass.read_factor(block[Role::StreamScale].weight.value));
  }
}

}  // namespace graft
