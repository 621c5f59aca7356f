#pragma once

#include "backend/cpu/kernels/experts.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// What an expert runs on: one thread, or all of them. Its results are the same on both.
struct Crew {
  Backend& backend;
  /// Null for one thread.
  Workers* workers;
  const ExpertKernels& kernels;
  /// Of `expert_bytes`.
  std::byte* memory;
};

Index expert_bytes(const Experts& op);

/// These take an expert's rows through both layers, a few hundred at a time, so that what lies
/// between the two stays in the cache.
void run_expert(const Crew& crew, const Experts& op, Index expert);
void run_expert(const Crew& crew, const ExpertsBackward& op, Index expert);

}  // namespace graft::cpu
