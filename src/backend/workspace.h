#pragma once

// What an operation takes on a GPU beside its arguments, for planning. Only those count that grow
// with the batch; the device keeps some memory back for the rest.

#include "backend/delta_layout.h"
#include "backend/experts.h"
#include "backend/recurrence.h"

namespace graft {

/// Each row's input, and what lies between the two layers.
inline Index workspace_bytes(const Experts& op) {
  return float_bytes(op.x.type, op.out.rows * (op.x.cols + 3 * op.down.inputs()));
}

inline Index workspace_bytes(const ExpertsBackward& op) {
  const Experts& forward = op.forward;
  return float_bytes(forward.x.type,
                     forward.wide.rows * (forward.x.cols + 4 * forward.down.inputs()));
}

inline Index workspace_bytes(const DeltaRule& op) {
  return DeltaLayout::chunk_count(op) * (op.num_k_heads() * DeltaLayout::of(op).keys_bytes() +
                                         op.heads() * DeltaLayout::kTermsBytes);
}

inline Index workspace_bytes(const DeltaRuleBackward& op) {
  const DeltaRule& forward = op.forward;
  const DeltaLayout layout = DeltaLayout::of(forward);
  const Index chunks = DeltaLayout::chunk_count(forward);
  const Index values = layout.values_bytes(2 * layout.gradient_parts() + layout.input_parts());
  const Index head = chunks * (DeltaLayout::kTermsBytes + values) +
                     2 * forward.snapshots.rows * layout.memory_bytes() +
                     float_bytes(DType::F32, 2 * forward.q.rows);
  return workspace_bytes(forward) + forward.heads() * head +
         forward.num_k_heads() * chunks * layout.sums_bytes();
}

}  // namespace graft
