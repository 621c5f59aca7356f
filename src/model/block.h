#pragma once

#include <span>

#include "families/model_spec.h"
#include "model/weights.h"
#include "ops/pass.h"

namespace graft {

/// All that one block hands to the next, with its gradient.
struct BlockState {
  Stream hidden;

  /// A copy of the data, in saved memory, from which to run a block again. It shares the gradient.
  BlockState checkpoint(Pass& pass) const;
};

/// What a block reads and does not change.
struct BlockContext {
  const ModelSpec& spec;
  const Weights& weights;
  /// One for each of the spec's sets of frequencies.
  std::span<const Matrix> rope_tables;
  int index = 0;

  const Module& operator[](Role role) const { return weights.at(index, role); }
};

void run_block(Pass& pass, const BlockContext& block, BlockState& state);

}  // namespace graft
