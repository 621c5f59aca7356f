// Unless it says otherwise, a block is one warp, with one token.

#include "backend/cuda/kernels/functions.h"
#include "backend/cuda/kernels/ranking.h"

namespace graft::cuda {
namespace {

/// A token's score for each expert.
class Scores {
 public:
  __device__ Scores(const Matrix& logits, Index token, bool softmax)
      : logits_(row_of(logits, token)), softmax_(softmax) {
    if (!softmax) return;
    for_team_columns(logits_.count, 1, [&](Index i) { max_ = fmaxf(max_, logits_[i]); });
    max_ = warp_max(max_);
    for_team_columns(logits_.count, 1, [&](Index i) { total_ += expf(logits_[i] - max_); });
    total_ = warp_sum(total_);
  }

  __device__ Scores(const Route& op, Index token)
      : Scores(op.logits, token, op.rule.scores == RoutingRule::Scores::Softmax) {}

  __device__ float logit(Index expert) const { return logits_[expert]; }
  __device__ float operator[](Index expert) const {
    return softmax_ ? expf(logits_[expert] - max_) / total_ : sigmoid(logits_[expert]);
  }

 private:
  Row logits_;
  bool softmax_;
  float max_ = -INFINITY;
  float total_ = 0;
};

__device__ inline float divisor(const Route& op, const Scores& scores,
                                const std::int32_t* choices) {
  if (!op.rule.renormalize) return 1;
  float sum = 0;
  for_team_columns(op.rule.chosen, 1, [&](Index slot) { sum += scores[choices[slot]]; });
  const bool pads = op.rule.scores == RoutingRule::Scores::Sigmoid;
  return warp_sum(sum) + (pads ? static_cast<float>(kRoutingSumPadding) : 0);
}

__device__ inline float factor_of(const Route& op, Index expert) {
  return op.rule.scale * (op.expert_scales ? load(op.expert_scales, 0, expert) : 1);
}

template <class Value>
__device__ inline float group_value(const RoutingRule& rule, Index group, const Value& value) {
  const Index size = rule.experts / rule.groups;
  float best = -INFINITY;
  float second = -INFINITY;
  for (Index expert = group * size; expert < (group + 1) * size; ++expert) {
    const float own = fmaxf(value(expert), -INFINITY);
    second = fmaxf(second, fminf(best, own));
    best = fmaxf(best, own);
  }
  return rule.group_score == RoutingRule::GroupScore::TopTwoSum && size > 1 ? best + second : best;
}

}  // namespace

// Shared memory holds a rank for each expert, and then for each group.
GRAFT_KERNEL_WITH(route, kWarp) {
  const RoutingRule& rule = job.rule;
  const Index token = blockIdx.x;
  const Scores scores(job, token);
  const auto value = [&](Index expert) {
    if (job.ranks_by_logit()) return scores.logit(expert);
    return scores[expert] + (job.selection_bias ? load(job.selection_bias, 0, expert) : 0);
  };
  auto* ranks = reinterpret_cast<std::uint32_t*>(shared_memory());
  for_team_columns(rule.experts, 1, [&](Index expert) { ranks[expert] = rank_of(value(expert)); });
  if (rule.chosen_groups < rule.groups) {
    std::uint32_t* group_ranks = ranks + rule.experts;
    for_team_columns(rule.groups, 1, [&](Index group) {
      group_ranks[group] = rank_of(group_value(rule, group, value));
    });
    __syncwarp();
    const Index size = rule.experts / rule.groups;
    const auto close_unless_chosen = [&](Index group, unsigned chosen) {
      if (group >= rule.groups || has_own_lane(chosen)) return;
      for (Index expert = group * size; expert < (group + 1) * size; ++expert) ranks[expert] = 0;
    };
    for_best(
        rule.groups, rule.chosen_groups, [&](Index i) { return group_ranks[i]; },
        close_unless_chosen);
    __syncwarp();
  }

  std::int32_t* choices = &job.choices[token * rule.chosen];
  int taken = 0;
  const auto take = [&](Index expert, unsigned chosen) {
    if (has_own_lane(chosen))
      choices[taken + lanes_before(chosen)] = static_cast<std::int32_t>(expert);
    taken += __popc(chosen);
  };
  for_best(
      rule.experts, rule.chosen, [&](Index i) { return ranks[i]; }, take);
  __syncwarp();
  const float sum = divisor(job, scores, choices);
  for_team_columns(rule.chosen, 1, [&](Index slot) {
    store(job.weights, token, slot, scores[choices[slot]] / sum * factor_of(job, choices[slot]));
  });
}

GRAFT_KERNEL_WITH(route_backward, kWarp) {
  const Route& route = job.op.forward;
  const RoutingRule& rule = route.rule;
  const Index token = blockIdx.x;
  const std::int32_t* choices = &route.choices[token * rule.chosen];
  const Scores scores(route, token);
  const float sum = divisor(route, scores, choices);
  const Row dweights = row_of(job.op.dweights, token);

  // The mean gradient of the chosen, weighted by their probabilities.
  float mean = 0;
  for_team_columns(rule.chosen, 1, [&](Index slot) {
    mean =
        fmaf(dweights[slot] * factor_of(route, choices[slot]), scores[choices[slot]] / sum, mean);
  });
  mean = warp_sum(mean);

  for_team_columns(rule.experts, 1, [&](Index expert) {
    const Index slot = last_at_most(rule.chosen, expert, [&](Index i) { return choices[i]; });
    const bool chosen = choices[slot] == expert;
    const float dweight = chosen ? dweights[slot] : 0;
    const float score = scores[expert];
    const float prob = chosen ? score / sum : 0;
    // With the score as a factor. Weights that add up to 1 leave the softmax nothing to take.
    float gradient = prob * (dweight * factor_of(route, expert) - (rule.renormalize ? mean : 0));
    if (rule.scores == RoutingRule::Scores::Sigmoid) {
      gradient *= 1 - score;
    } else if (!rule.renormalize) {
      gradient = fmaf(-score, mean, gradient);
    }
    store(job.op.dlogits, token, expert, gradient);
    if (job.dscales) store(job.dscales, token, expert, dweight * rule.scale * prob);
  });
}

GRAFT_KERNEL_WITH(tally, kWarp) {
  const Index token = blockIdx.x;
  const Index experts = job.op.logits.cols;
  const Scores scores(job.op.logits, token, true);
  const auto write = [&](Index expert, unsigned chosen) {
    if (expert >= experts) return;
    store(job.counts, token, expert, has_own_lane(chosen) ? 1 : 0);
    store(job.probs, token, expert, scores[expert]);
  };
  for_best(
      experts, job.op.chosen, [&](Index i) { return rank_of(scores.logit(i)); }, write);
}

GRAFT_KERNEL_WITH(balance_gradient, kWarp) {
  const Index token = blockIdx.x;
  const Index span = span_index(job.spans, token);
  const Scores scores(job.logits, token, true);
  const Row counts = row_of(job.counts, span);
  float mean = 0;
  for_team_columns(counts.count, 1, [&](Index i) { mean = fmaf(scores[i], counts[i], mean); });
  mean = warp_sum(mean);
  const float factor = job.scale / static_cast<float>(job.spans[span].length);
  for_team_columns(counts.count, 1, [&](Index i) {
    store(job.dlogits, token, i, factor * scores[i] * (counts[i] - mean), true);
  });
}

// A block for each expert. Each warp looks through one stretch of the slots: first to count those
// that go before its own, and then to place its own.
GRAFT_KERNEL(dispatch) {
  constexpr int kWarps = kBlockThreads / kWarp;
  const auto expert = static_cast<std::int32_t>(blockIdx.x);
  const Index slots = std::ssize(job.choices);
  const Index stretch = ceil_div(slots, kWarps);
  const Index first = warp() * stretch;
  const Index end = imin(slots, first + stretch);
  unsigned lower = 0;
  unsigned equal = 0;
  for (Index slot = first + lane(); slot < end; slot += kWarp) {
    lower += job.choices[slot] < expert ? 1 : 0;
    equal += job.choices[slot] == expert ? 1 : 0;
  }
  lower = __reduce_add_sync(kAllLanes, lower);
  equal = __reduce_add_sync(kAllLanes, equal);
  __shared__ unsigned counts[2][kWarps];
  if (lane() == 0) {
    counts[0][warp()] = lower;
    counts[1][warp()] = equal;
  }
  __syncthreads();
  std::int32_t row = 0;
  for (int other = 0; other < kWarps; ++other) {
    row += static_cast<std::int32_t>(counts[0][other] + (other < warp() ? counts[1][other] : 0));
  }
  if (thread() == 0) {
    job.rows.starts[expert] = row;
    if (expert == 0) job.rows.starts.back() = static_cast<std::int32_t>(slots);
  }
  for (Index start = first; start < end && equal > 0; start += kWarp) {
    const Index slot = start + lane();
    const unsigned found = __ballot_sync(kAllLanes, slot < end && job.choices[slot] == expert);
    if (has_own_lane(found)) {
      const std::int32_t place = row + lanes_before(found);
      const Index token = slot / job.weights.cols;
      job.rows.tokens[place] = static_cast<std::int32_t>(token);
      job.rows.places[slot] = place;
      store(job.rows.weights, place, 0, load(job.weights, token, slot % job.weights.cols));
    }
    row += __popc(found);
  }
}

}  // namespace graft::cuda
