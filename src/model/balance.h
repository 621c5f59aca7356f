#pragma once

// The load-balancing loss, as transformers defines it for one sequence. Over all its tokens and all
// layers with experts, f is how often a token takes an expert and p the expert's mean probability.
// The loss is the number of experts times dot(f, p), which under even load is the top-k.

#include <vector>

#include "families/model_spec.h"
#include "ops/experts.h"

namespace graft {

/// With a `balance_scale`, takes memory for the sums that lasts the pass.
RouterTraining start_routers(Pass& pass, const ModelSpec& spec, MoeCombineGradientStrategy strategy,
                             float balance_scale);

/// The sum of each sequence's loss times its tokens. `host` is scratch memory.
double read_balance_loss(const RouterTraining& routers, const ModelSpec& spec, const Batch& batch,
                         Backend& backend, std::vector<float>& host);

}  // namespace graft
