#pragma once

#include "backend/cpu/isa.h"
#include "backend/experts.h"

namespace graft::cpu {

/// A gate with a limit, on rows of an expert's first layer. All are in the compute type.
struct ClampedGate {
  ExpertGate gate;
  Matrix wide;
  /// The result, or in the backward pass its gradient.
  Matrix narrow;
  Matrix dwide;
};

struct ExpertKernels {
  void (*combine)(const Combine& op, Index token);
  void (*serial_gradient)(const CombineGradient& op, Index token);
  void (*plane_gradient)(const CombineGradient& op, Index token);
  void (*clamped_gate)(const ClampedGate& op, Index row);
  void (*clamped_gate_backward)(const ClampedGate& op, Index row);
};

ExpertKernels expert_kernels(Isa isa);

}  // namespace graft::cpu
