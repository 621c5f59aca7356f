#pragma once

#include "backend/cpu/workers.h"
#include "backend/experts.h"

// Scalar code: a token has a few hundred logits at most, against millions of products.
namespace graft::cpu {

void run_routing(Workers& workers, const Route& op);
void run_routing(Workers& workers, const RouteBackward& op);
void run_routing(Workers& workers, const TallyBalance& op);
void run_routing(Workers& workers, const BalanceGradient& op);
void dispatch(const Dispatch& op);

}  // namespace graft::cpu
