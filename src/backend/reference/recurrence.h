#pragma once

#include "backend/recurrence.h"

namespace graft::reference {

class RecurrentLoops final : public RecurrentOperations {
 public:
  // convolution.cc
  void run(const Convolution& op) override;
  void run(const ConvolutionBackward& op) override;
  // delta_rule.cc
  void run(const DeltaRule& op) override;
  void run(const DeltaRuleBackward& op) override;
};

}  // namespace graft::reference
