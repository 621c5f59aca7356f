#pragma once

// The differentiable operations that carry a state along each of the batch's spans.

#include "ops/ops.h"

namespace graft {

struct ConvolutionSettings {
  Nonlinearity function = Nonlinearity::Silu;
  /// How many tokens lie between one tap and the next.
  Index dilation = 1;
  /// From the block's KV cache. Absent unless the pass generates.
  Matrix past_inputs;
};

/// A causal convolution of each column, and then the function. The backward pass reads `x`.
Value convolve(Pass& pass, const Value& x, const Module& module,
               const ConvolutionSettings& settings);

/// See DeltaRule, in backend/recurrence.h.
struct DeltaRuleInputs {
  Value q;
  Value k;
  Value v;
  Value strength;
  Value decay;
  Parameter decay_log;
  Parameter decay_bias;
};

struct DeltaRuleSettings {
  Index key_size = 0;
  bool tiled_heads = false;
  /// From the block's KV cache. Absent unless the pass generates.
  Matrix memory;
};

/// The result is not saved, so its reader must be one that has no need of it later: a norm.
Value delta_rule(Pass& pass, const DeltaRuleInputs& inputs, const DeltaRuleSettings& settings);

/// The columns of `x` are equal groups, each made of parts of these widths. Gives every group's
/// first part, then every group's second, and so on.
Value ungroup_columns(Pass& pass, const Value& x, std::initializer_list<Index> widths);

}  // namespace graft
