#pragma once

// The differentiable operations on several residual streams, which lie side by side in one
// Residual.

#include "ops/ops.h"

namespace graft {

/// Sets every stream to the first, which is `width` wide.
void repeat_stream(Pass& pass, const Residual& streams, Index width);

/// The mean of `count` streams, each value times the sigmoid of its gate.
Value mix_streams(Pass& pass, const Value& x, const Value& gates, Index count);

/// Adds `sum` to each stream, times 2 sigmoid(the stream's logit / the number of streams). The
/// backward step sets the sum's gradient, and reads its data.
void write_streams(Pass& pass, const Residual& sum, const Value& logits, Residual& streams);

/// `values` for each stream, gated by how well the stream's query and key agree.
Value gate_values(Pass& pass, const Value& queries, const Value& keys, const Value& values);

/// Multiplies `x` in place.
void scale(Pass& pass, const Value& x, float factor);

/// Adds `x` to the stream, as its one reader.
void add_to_stream(Pass& pass, const Value& x, Residual& stream);

}  // namespace graft
