#pragma once

// The load-balancing loss, as transformers defines it for one sequence. Over all its tokens and all
// layers with experts, f is how often a token takes an expert and p the expert's mean probability.
// The loss is the number of experts times dot(f, p), which under even load is the top-k.

#include <span>

#include "families/model_spec.h"
#include "ops/experts.h"

namespace graft {

/// With a `balance_scale`, takes memory for the sums that lasts the pass.
RouterTraining start_routers(Pass& pass, const ModelSpec& spec, MoeCombineGradientStrategy strategy,
                             float balance_scale);

/// The sum of each sequence's loss times its tokens. It takes the routers' sums.
double balance_loss_of(std::span<const float> counts, std::span<const float> probabilities,
                       const ModelSpec& spec, const Batch& batch);

}  // namespace graft
