#pragma once

#include <array>
#include <span>

#include "families/model_spec.h"
#include "model/weights.h"
#include "ops/ops.h"

namespace graft {

/// Keys, after RoPE, and values, for later blocks to attend to.
struct SharedKeys {
  Residual keys;
  Residual values;
};

/// All that one block hands to the next, with its gradient. A part that the model lacks is absent.
struct BlockState {
  /// The residual streams, side by side.
  Residual hidden;
  /// Each block's columns, side by side. Set before the first block.
  Residual per_layer_inputs;
  /// Each is set once, by one block. With a KV cache they are absent, since the blocks share that.
  std::array<SharedKeys, kSharedKeySlots> shared;
  /// With several residual streams: the gradient of a sublayer's output, while its backward steps
  /// run.
  Matrix output_gradient;

  /// Takes scratch memory for all of it.
  static BlockState make(Pass& pass, const ModelSpec& spec);

  /// The state from which to run a block again. What blocks change is copied to saved memory; the
  /// rest, and all gradients, it shares.
  BlockState checkpoint(Pass& pass) const;

  /// Whether anything that led here trains. Shared keys that do have reached `hidden` too.
  bool needs_gradient() const { return hidden.needs_gradient || per_layer_inputs.needs_gradient; }

  /// Marks what `block` wrote as needing its gradient, after the block ran without the tape.
  void expect_gradient(const BlockSpec& block);
  /// The same for all of it, when it comes from another rank.
  void expect_all_gradients();
};

struct RouterTraining;

/// What a block reads and does not change.
struct BlockContext {
  const ModelSpec& spec;
  const Weights& weights;
  /// One for each of the spec's sets of frequencies.
  std::span<const Matrix> rope_tables;
  /// kNoBlock for the modules outside the blocks.
  int index = 0;
  /// Null unless the pass trains.
  const RouterTraining* routers = nullptr;

  const Module& operator[](Role role) const { return weights.at(index, role); }
  /// Null unless the pass generates.
  const BlockKvCache* cache(const Pass& pass) const {
    return pass.batch.cache.empty() ? nullptr : &pass.batch.cache[index];
  }
  NormSettings norm_settings() const {
    return {spec.norm.epsilon, spec.norm.centered, spec.norm.offset};
  }
  /// For a norm of several residual streams, each by itself.
  NormSettings streams_norm_settings() const {
    return {spec.norm.epsilon, spec.norm.centered, spec.norm.offset, spec.hidden};
  }
};

/// Sets the state that the first block reads, from the batch's tokens.
void embed_inputs(Pass& pass, const BlockContext& outer, BlockState& state);

void run_block(Pass& pass, const BlockContext& block, BlockState& state);

/// The mean of several normalised residual streams, under the gates that `up` makes of their
/// `narrow` projection.
Value gated_mean(Pass& pass, const Value& streams, const Value& narrow, const Module& up,
                 Index count);

}  // namespace graft
