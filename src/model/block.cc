#include "model/block.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "model/ngrams.h"
#include "model/sublayer.h"
#include "ops/hyper_connections.h"
#include "ops/output_rows.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

// The modules around a sublayer. The last three are for several residual streams.
struct SublayerRoles {
  Role input_norm;
  Role output_norm;
  Role gates_down;
  Role gates_up;
  Role write;
};

constexpr SublayerRoles kMixerRoles{Role::MixerNorm, Role::MixerOutputNorm, Role::MixerStreamsDown,
                                    Role::MixerStreamsUp, Role::MixerStreamsWrite};
constexpr SublayerRoles kFeedForwardRoles{Role::FeedForwardNorm, Role::FeedForwardOutputNorm,
                                          Role::FeedForwardStreamsDown, Role::FeedForwardStreamsUp,
                                          Role::FeedForwardStreamsWrite};

// `choice` is a block's mixer or its feed-forward.
template <class Choice>
void add_sublayer(Pass& pass, const BlockContext& block, const Choice& choice,
                  const SublayerRoles& roles, BlockState& state) {
  const SublayerScope scope(pass);
  const auto run = [&](const Value& x, Residual& sum) {
    // An output norm needs the whole output, so such a sublayer sums its partial sums itself.
    const bool leaves_partial = !block.spec.blocks[block.index].output_norms;
    Residual partial = leaves_partial ? begin_partial_sum(pass, sum) : Residual{};
    const Sublayer place{enter_shards(pass, x), leaves_partial ? partial : sum, roles.output_norm,
                         state};
    std::visit([&](const auto& sublayer) { run_sublayer(pass, block, sublayer, place); }, choice);
    if (leaves_partial) add_partial_sums(pass, partial, sum);
  };
  const Module& input_norm = block[roles.input_norm];
  const Index count = block.spec.streams.count;
  if (count == 0) {
    run(norm(pass, state.hidden, input_norm, block.norm_settings()), state.hidden);
    return;
  }
  const Value streams = norm(pass, state.hidden, input_norm, block.streams_norm_settings());
  const Value to_mix = second_view(pass, streams);
  const auto projected = linear(pass, streams, {&block[roles.gates_down], &block[roles.write]});
  Residual sum{pass.take(DType::F32, pass.batch.size(), block.spec.hidden), state.output_gradient};
  pass.run(Fill{sum.data, 0});
  run(gated_mean(pass, to_mix, projected[0], block[roles.gates_up], count), sum);
  write_streams(pass, sum, projected[1], state.hidden);
}

// Whether the block's feed-forward may leave out the tokens that reach no head. Up to half, the
// copies take less memory than that saves, so a plan for all tokens still holds.
bool skips_prompts(const Pass& pass, const BlockContext& block) {
  const ModelSpec& spec = block.spec;
  const Index outputs = std::ssize(pass.batch.output_rows);
  return block.index + 1 == std::ssize(spec.blocks) && pass.batch.cache.empty() && outputs > 0 &&
         2 * outputs <= pass.batch.size() && spec.streams.count == 0 && !pass.splits_tensors() &&
         pass.observer == nullptr &&
         std::holds_alternative<DenseFeedForwardSpec>(spec.blocks.back().feed_forward);
}

void add_per_layer_input(Pass& pass, const BlockContext& block, BlockState& state) {
  const SublayerScope scope(pass);
  const PerLayerInputSpec& spec = block.spec.per_layer_input;
  const Value gate =
      linear(pass, copy_residual(pass, state.hidden), {&block[Role::PerLayerGate]})[0];
  const Value input =
      view_residual(pass, state.per_layer_inputs, block.index * spec.width, spec.width);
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
      linear(pass, copy_residual(pass, state.hidden), {&outer[Role::PerLayerProjection]})[0];
  // The projection is to be divided by sqrt(hidden), which to the norm only makes epsilon larger.
  NormSettings settings = outer.norm_settings();
  settings.epsilon *= static_cast<float>(outer.spec.hidden);
  add_norm(pass, projected, outer[Role::PerLayerProjectionNorm], settings, state.per_layer_inputs);
  scale_residual(pass, state.per_layer_inputs, std::numbers::sqrt2_v<float> / 2);
}

// The attention of a block that leaves its keys for later ones, or null.
const AttentionSpec* sharing_attention(const BlockSpec& block) {
  const auto* mixer = std::get_if<AttentionSpec>(&block.mixer);
  return mixer != nullptr && mixer->shared_slot >= 0 && !mixer->reuses_keys ? mixer : nullptr;
}

}  // namespace

BlockState BlockState::make(Pass& pass, const ModelSpec& spec) {
  BlockState state{.hidden = make_residual(pass, DType::F32,
                                           std::max<Index>(spec.streams.count, 1) * spec.hidden)};
  if (spec.streams.count > 0 && pass.recording) {
    state.output_gradient = pass.scratch.take(DType::F32, pass.batch.size(), spec.hidden);
  }
  if (const Index width = spec.per_layer_input.width; width > 0) {
    state.per_layer_inputs = make_residual(pass, DType::F32, width * std::ssize(spec.blocks));
  }
  if (!pass.batch.cache.empty()) return state;
  for (const BlockSpec& block : spec.blocks) {
    const AttentionSpec* mixer = sharing_attention(block);
    if (mixer == nullptr) continue;
    SharedKeys& slot = state.shared.at(mixer->shared_slot);
    ensure(!slot.keys.data, "one block to fill each slot of shared keys");
    slot.keys = make_residual(pass, pass.compute, mixer->num_kv_heads * mixer->head_size);
    slot.values = make_residual(pass, pass.compute, slot.keys.data.cols);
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

void BlockState::expect_all_gradients() {
  hidden.needs_gradient = per_layer_inputs.needs_gradient = true;
  for (SharedKeys& slot : shared) slot.keys.needs_gradient = slot.values.needs_gradient = true;
}

void embed_inputs(Pass& pass, const BlockContext& outer, BlockState& state) {
  const ModelSpec& spec = outer.spec;
  Residual first{state.hidden.data.col_range(0, spec.hidden),
                 state.hidden.gradient.col_range(0, spec.hidden)};
  embed_tokens(pass, outer[Role::Embedding], spec.embedding_scale, first);
  if (spec.learned_positions) {
    embed(pass, outer[Role::PositionEmbedding], pass.batch.positions, 1, first, true);
  }
  state.hidden.needs_gradient = first.needs_gradient;
  if (spec.streams.count > 0) repeat_stream(pass, state.hidden, spec.hidden);
  if (spec.per_layer_input.width > 0) embed_per_layer_inputs(pass, outer, state);
}

void add_output(Pass& pass, const BlockContext& block, const Value& x, Role output,
                const Sublayer& place) {
  if (!block.spec.blocks[block.index].output_norms) {
    add_linear(pass, x, block[output], place.sum);
    return;
  }
  add_norm(pass, sum_partials(pass, linear(pass, x, {&block[output]})[0]), block[place.output_norm],
           block.norm_settings(), place.sum);
}

Value gated_mean(Pass& pass, const Value& streams, const Value& narrow, const Module& up,
                 Index count) {
  scale(pass, narrow, 1 / static_cast<float>(count));
  const Value gates = linear(pass, activate(pass, Nonlinearity::Silu, narrow, {}), {&up})[0];
  return mix_streams(pass, streams, gates, count);
}

void run_block(Pass& pass, const BlockContext& block, BlockState& state) {
  const BlockSpec& spec = block.spec.blocks[block.index];
  if (spec.ngrams) add_ngram_embeddings(pass, block, *spec.ngrams, state.hidden);
  add_sublayer(pass, block, spec.mixer, kMixerRoles, state);
  if (skips_prompts(pass, block)) {
    on_output_rows(pass, state.hidden, [&](Residual& outputs) {
      BlockState own{.hidden = outputs};
      add_sublayer(pass, block, spec.feed_forward, kFeedForwardRoles, own);
      outputs = own.hidden;
    });
  } else {
    add_sublayer(pass, block, spec.feed_forward, kFeedForwardRoles, state);
  }
  if (block.spec.per_layer_input.width > 0) add_per_layer_input(pass, block, state);
  if (spec.scales_stream) {
    scale_residual(pass, state.hidden, 1, block[Role::StreamScale].weight.value);
  }
}

}  // namespace graft
