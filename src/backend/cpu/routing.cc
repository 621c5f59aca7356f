#include "backend/cpu/routing.h"

#include <cmath>
#include <numeric>

namespace graft::cpu {
namespace {

using Numbers = std::span<double>;
using Logits = std::span<const float>;

// A worker's memory: each has a place for every expert.
struct Desk {
  Numbers scores;
  Numbers more;
  Integers places;
  Integers groups;
};

template <class Body>
void for_each_with_desk(Workers& workers, Index count, Index step, Index experts,
                        const Body& body) {
  const auto size = static_cast<std::size_t>(experts);
  workers.reserve_own(experts * Index{2 * sizeof(double) + 2 * sizeof(std::int32_t)});
  workers.pool.run(ceil_div(count, step), [&](Index task, int worker) {
    auto* numbers = reinterpret_cast<double*>(workers.own(worker));
    auto* integers = reinterpret_cast<std::int32_t*>(numbers + 2 * size);
    const Desk desk{
        {numbers, size}, {numbers + size, size}, {integers, size}, {integers + size, size}};
    for (Index i = task * step; i < std::min(count, (task + 1) * step); ++i) body(i, desk);
  });
}

constexpr Index kTokensPerTask = 32;

Logits logits_of(const Matrix& logits, Index token) {
  return {logits.floats(token), static_cast<std::size_t>(logits.cols)};
}

double sigmoid(float logit) { return 1 / (1 + double{std::exp(-logit)}); }

void softmax(Logits logits, Numbers probs) {
  const float max_logit = std::ranges::max(logits);
  std::ranges::transform(logits, probs.begin(), [=](float x) { return std::exp(x - max_logit); });
  const double inverse = 1 / std::accumulate(probs.begin(), probs.end(), 0.0);
  for (double& prob : probs) prob *= inverse;
}

// The places of the largest values on offer. Among equals, the first to be offered stays.
class Leaders {
 public:
  Leaders(std::span<const double> values, Integers places) : values_(values), places_(places) {}

  void offer(Index place) {
    const double value = values_[place];
    if (count_ == places_.size() && !(value > values_[places_.back()])) return;
    count_ = std::min(count_ + 1, places_.size());
    std::size_t at = count_ - 1;
    for (; at > 0 && value > values_[places_[at - 1]]; --at) places_[at] = places_[at - 1];
    places_[at] = static_cast<std::int32_t>(place);
  }

  void offer(Index first, Index count) {
    for (Index place = first; place < first + count; ++place) offer(place);
  }

 private:
  std::span<const double> values_;
  Integers places_;
  std::size_t count_ = 0;
};

void rank_experts(const Route& op, Logits logits, Numbers ranks) {
  if (op.ranks_by_logit()) {
    std::ranges::copy(logits, ranks.begin());
  } else if (op.rule.scores == RoutingRule::Scores::Softmax) {
    softmax(logits, ranks);
  } else {
    std::ranges::transform(logits, ranks.begin(), sigmoid);
  }
  if (!op.selection_bias) return;
  for (std::size_t e = 0; e < ranks.size(); ++e) ranks[e] += op.selection_bias.floats()[e];
}

void choose(const RoutingRule& rule, const Desk& desk, Integers choices) {
  Leaders leaders(desk.scores, choices);
  if (rule.chosen_groups == rule.groups) {
    leaders.offer(0, rule.experts);
  } else {
    const Index size = rule.experts / rule.groups;
    const Integers best =
        desk.places.first(rule.group_score == RoutingRule::GroupScore::TopTwoSum ? 2 : 1);
    for (Index group = 0; group < rule.groups; ++group) {
      Leaders(desk.scores, best).offer(group * size, size);
      desk.more[group] = 0;
      for (const Index e : best) desk.more[group] += desk.scores[e];
    }
    const Integers open = desk.groups.first(rule.chosen_groups);
    Leaders(desk.more, open).offer(0, rule.groups);
    std::ranges::sort(open);
    for (const Index group : open) leaders.offer(group * size, size);
  }
  std::ranges::sort(choices);
}

// One token's weights before their factors. `probs` is by expert. Only a softmax that is not
// renormalised sets those of the experts that were not chosen.
class Probs {
 public:
  Probs(const Route& op, Index token, Numbers memory)
      : choices(op.choices.subspan(token * op.rule.chosen, op.rule.chosen)), probs(memory) {
    const Logits logits = logits_of(op.logits, token);
    double sum = 0;
    if (op.rule.scores == RoutingRule::Scores::Sigmoid) {
      for (const Index e : choices) probs[e] = sigmoid(logits[e]);
      sum = kRoutingSumPadding;
    } else if (op.rule.renormalize) {
      float max_logit = logits[choices[0]];
      for (const Index e : choices) max_logit = std::max(max_logit, logits[e]);
      for (const Index e : choices) probs[e] = std::exp(logits[e] - max_logit);
    } else {
      softmax(logits, probs);
    }
    if (!op.rule.renormalize) return;
    for (const Index e : choices) sum += probs[e];
    for (const Index e : choices) probs[e] /= sum;
  }

  const Integers choices;
  const Numbers probs;
};

double factor_of(const Route& op, Index expert) {
  return double{op.rule.scale} * (op.expert_scales ? op.expert_scales.floats()[expert] : 1);
}

void route_backward(const RouteBackward& op, Index token, const Desk& desk) {
  const Route& route = op.forward;
  const auto [choices, probs] = Probs(route, token, desk.scores);
  const Numbers dprobs = desk.more;
  const bool is_sigmoid = route.rule.scores == RoutingRule::Scores::Sigmoid;
  double mean = 0;
  for (std::size_t slot = 0; slot < choices.size(); ++slot) {
    const Index e = choices[slot];
    dprobs[e] = op.dweights.floats(token)[slot] * factor_of(route, e);
    if (!is_sigmoid || route.rule.renormalize) mean += dprobs[e] * probs[e];
  }
  float* dlogits = op.dlogits.floats(token);
  const bool all_count = !is_sigmoid && !route.rule.renormalize;
  for (Index e = 0; e < route.rule.experts; ++e) {
    dlogits[e] = all_count ? static_cast<float>(-probs[e] * mean) : 0;
  }
  for (const Index e : choices) {
    const double slope = is_sigmoid ? sigmoid(-route.logits.floats(token)[e]) : 1;
    dlogits[e] = static_cast<float>(probs[e] * (dprobs[e] - mean) * slope);
  }
}

}  // namespace

void run_routing(Workers& workers, const Route& op) {
  const auto route = [&](Index token, const Desk& desk) {
    rank_experts(op, logits_of(op.logits, token), desk.scores);
    choose(op.rule, desk, op.choices.subspan(token * op.rule.chosen, op.rule.chosen));
    const auto [choices, probs] = Probs(op, token, desk.scores);
    float* weight = op.weights.floats(token);
    for (const Index e : choices) *weight++ = static_cast<float>(probs[e] * factor_of(op, e));
  };
  for_each_with_desk(workers, op.logits.rows, kTokensPerTask, op.rule.experts, route);
}

void run_routing(Workers& workers, const RouteBackward& op) {
  const Route& route = op.forward;
  const Index tokens = route.logits.rows;
  for_each_with_desk(workers, tokens, kTokensPerTask, route.rule.experts,
                     [&](Index token, const Desk& desk) { route_backward(op, token, desk); });
  if (!op.dexpert_scales || tokens == 0) return;
  // One task, to keep the order of the sums.
  for_each_with_desk(workers, tokens, tokens, route.rule.experts,
                     [&](Index token, const Desk& desk) {
                       const auto [choices, probs] = Probs(route, token, desk.scores);
                       const float* dweight = op.dweights.floats(token);
                       for (const Index e : choices) {
                         op.dexpert_scales.floats()[e] +=
                             static_cast<float>(*dweight++ * probs[e] * route.rule.scale);
                       }
                     });
}

void run_routing(Workers& workers, const TallyBalance& op) {
  const auto tally = [&](Index i, const Desk& desk) {
    const Numbers sums = desk.more;
    const Integers best = desk.places.first(op.chosen);
    std::ranges::fill(sums, 0);
    for (Index at = 0; at < op.spans[i].length; ++at) {
      const Logits logits = logits_of(op.logits, op.spans[i].begin + at);
      std::ranges::copy(logits, desk.scores.begin());
      Leaders(desk.scores, best).offer(0, op.logits.cols);
      for (const Index e : best) ++op.counts.floats(i)[e];
      softmax(logits, desk.scores);
      std::ranges::transform(sums, desk.scores, sums.begin(), std::plus());
    }
    float* total = op.probabilities.floats(i);
    for (const double sum : sums) *total++ += static_cast<float>(sum);
  };
  for_each_with_desk(workers, std::ssize(op.spans), 1, op.logits.cols, tally);
}

void run_routing(Workers& workers, const BalanceGradient& op) {
  const auto add_gradient = [&](Index token, const Desk& desk) {
    const auto span = std::ranges::upper_bound(op.spans, token, {}, &Span::begin) - 1;
    const float* counts = op.counts.floats(span - op.spans.begin());
    softmax(logits_of(op.logits, token), desk.scores);
    const double mean = std::inner_product(desk.scores.begin(), desk.scores.end(), counts, 0.0);
    const double scale = op.scale / static_cast<double>(span->length);
    for (Index e = 0; e < op.logits.cols; ++e) {
      op.dlogits.floats(token)[e] +=
          static_cast<float>(scale * desk.scores[e] * (counts[e] - mean));
    }
  };
  for_each_with_desk(workers, op.logits.rows, kTokensPerTask, op.logits.cols, add_gradient);
}

// A counting sort. Filling each expert's rows from their end leaves its start behind.
void dispatch(const Dispatch& op) {
  const ExpertRows& rows = op.rows;
  std::ranges::fill(rows.starts, 0);
  for (const Index e : op.choices) ++rows.starts[e];
  std::partial_sum(rows.starts.begin(), rows.starts.end(), rows.starts.begin());
  for (Index slot = std::ssize(op.choices) - 1; slot >= 0; --slot) {
    const Index token = slot / op.weights.cols;
    const std::int32_t row = --rows.starts[op.choices[slot]];
    rows.places[slot] = row;
    rows.tokens[row] = static_cast<std::int32_t>(token);
    *rows.weights.floats(row) = op.weights.floats(token)[slot % op.weights.cols];
  }
}

}  // namespace graft::cpu
