#pragma once

#include "backend/experts.h"
#include "backend/reference/loops.h"

namespace graft::reference {

class ExpertLoops final : public ExpertOperations {
 public:
  explicit ExpertLoops(DType compute) : compute_(compute) {}

  // routing.cc
  void run(const Route& op) override;
  void run(const RouteBackward& op) override;
  void run(const TallyBalance& op) override;
  void run(const BalanceGradient& op) override;
  void run(const Dispatch& op) override;
  void run(const Combine& op) override;
  void run(const CombineGradient& op) override;
  // experts.cc
  void run(const Experts& op) override;
  void run(const ExpertsBackward& op) override;

 private:
  DType compute_;
};

}  // namespace graft::reference
