#pragma once

#include "backend/cpu/groups.h"
#include "backend/cpu/kernels/delta.h"
#include "backend/recurrence.h"

namespace graft::cpu {

class RecurrenceRunner final : public RecurrentOperations {
 public:
  explicit RecurrenceRunner(const Device& device);

  // convolution.cc
  void run(const Convolution& op) override;
  void run(const ConvolutionBackward& op) override;
  // delta_rule.cc
  void run(const DeltaRule& op) override;
  void run(const DeltaRuleBackward& op) override;

 private:
  Workers& workers_;
  DeltaKernels delta_;
};

}  // namespace graft::cpu
