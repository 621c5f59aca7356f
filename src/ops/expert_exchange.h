#pragma once

// Experts that lie on several ranks. Each row of a dispatch travels to its expert's rank, and the
// result travels back. All ranks of the group take each of these steps together.

#include "backend/experts.h"
#include "ops/pass.h"

namespace graft {

struct ExpertExchange {
  /// This rank's experts on the rows that came, each of which is one token of weight 1. Only `x`,
  /// `rows` and `gate` are set. No rows may have come.
  Experts own;
  /// For each rank: the dispatch's rows that went to it, and the tokens of `own` that came from it.
  std::span<Range> sent;
  std::span<Range> arrived;

  Index rows() const { return arrived.back().end(); }
};

/// Sends the inputs of the experts of `op`. A rehearsal takes the load for even. The inputs lie in
/// scratch memory, unless it `keeps_inputs`.
ExpertExchange send_to_experts(Pass& pass, const Experts& op, bool keeps_inputs);

/// Sends the gradient of each row's output, and gives those that came, in scratch memory.
Matrix send_output_gradients(Pass& pass, const Experts& op, const ExpertExchange& exchange,
                             const Matrix& dy);

/// Sends `results`, which has a row for each of `own`'s, back to the rows of the dispatches.
void return_from_experts(Pass& pass, const ExpertExchange& exchange, const Matrix& results,
                         const Matrix& to);

}  // namespace graft
