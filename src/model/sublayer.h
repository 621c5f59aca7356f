#pragma once

// The mixers and feed-forwards. Each has a file of its own.

#include "model/block.h"

namespace graft {

/// Where a mixer or feed-forward sits.
struct Sublayer {
  /// Its input, normalised.
  Value x;
  /// What it adds its output to: the residual stream or, where there are several, a sum from zero.
  Residual& sum;
  /// The norm of its output, in blocks that have those.
  Role output_norm;
  BlockState& state;
};

/// Ends a sublayer: its last linear layer, any norm after that, and the sum.
void add_output(Pass& pass, const BlockContext& block, const Value& x, Role output,
                const Sublayer& place);

void run_sublayer(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                  const Sublayer& place);
void run_sublayer(Pass& pass, const BlockContext& block, const MlaSpec& spec,
                  const Sublayer& place);
void run_sublayer(Pass& pass, const BlockContext& block, const GatedDeltaNetSpec& spec,
                  const Sublayer& place);
void run_sublayer(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
                  const Sublayer& place);
void run_sublayer(Pass& pass, const BlockContext& block, const ExpertsSpec& spec,
                  const Sublayer& place);

/// What a dense feed-forward's last layer reads.
Value widen(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
            const Value& x);

}  // namespace graft
