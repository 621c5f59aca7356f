#pragma once

// What an operation takes on a GPU beside its arguments, for planning. Only those count that grow
// with the pass; the device keeps some memory back for the rest.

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

inline Index workspace_bytes(const DeltaRuleBackward& op) {
  const DeltaRule& forward = op.forward;
  return float_bytes(DType::F32, forward.q.rows * (2 * forward.q.cols + 2 * forward.v.cols +
                                                   3 * forward.heads() * forward.key_size));
}

}  // namespace graft
