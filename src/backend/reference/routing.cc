#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/reference/expert_loops.h"

namespace graft::reference {
namespace {

using Numbers = std::vector<double>;

Numbers row_of(const Matrix& m, Index row) {
  Numbers values(m.cols);
  for (Index col = 0; col < m.cols; ++col) values[col] = get(m, row, col);
  return values;
}

Numbers softmax(Numbers values) {
  const double max = std::ranges::max(values);
  for (double& value : values) value = std::exp(value - max);
  const double total = std::accumulate(values.begin(), values.end(), 0.0);
  for (double& value : values) value /= total;
  return values;
}

// The gradient at a softmax's input.
Numbers through_softmax(const Numbers& probs, Numbers gradient) {
  const double mean = std::inner_product(probs.begin(), probs.end(), gradient.begin(), 0.0);
  for (std::size_t i = 0; i < probs.size(); ++i) gradient[i] = probs[i] * (gradient[i] - mean);
  return gradient;
}

Numbers scores_of(const Route& op, Index token) {
  Numbers values = row_of(op.logits, token);
  if (op.rule.scores == RoutingRule::Scores::Softmax) return softmax(values);
  for (double& value : values) value = 1 / (1 + std::exp(-value));
  return values;
}

// Of the `count` largest, ascending. NaN is the smallest.
std::vector<Index> best_places(const Numbers& values, Index count) {
  std::vector<Index> places(values.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater(), [&](Index place) {
    return std::isnan(values[place]) ? -std::numeric_limits<double>::infinity() : values[place];
  });
  places.resize(count);
  std::ranges::sort(places);
  return places;
}

std::vector<Index> choose(const Route& op, Index token) {
  const RoutingRule& rule = op.rule;
  Numbers ranks = op.ranks_by_logit() ? row_of(op.logits, token) : scores_of(op, token);
  for (Index e = 0; e < rule.experts && op.selection_bias; ++e) {
    ranks[e] += get(op.selection_bias, 0, e);
  }
  const Index size = rule.experts / rule.groups;
  const Index summed = rule.group_score == RoutingRule::GroupScore::TopTwoSum ? 2 : 1;
  Numbers group_ranks(rule.groups);
  for (Index group = 0; group < rule.groups; ++group) {
    const Numbers own(ranks.begin() + group * size, ranks.begin() + (group + 1) * size);
    for (const Index place : best_places(own, std::min(summed, size))) {
      group_ranks[group] += own[place];
    }
  }
  std::vector<Index> open;
  Numbers open_ranks;
  for (const Index group : best_places(group_ranks, rule.chosen_groups)) {
    for (Index e = group * size; e < (group + 1) * size; ++e) {
      open.push_back(e);
      open_ranks.push_back(ranks[e]);
    }
  }
  std::vector<Index> chosen = best_places(open_ranks, rule.chosen);
  for (Index& place : chosen) place = open[place];
  return chosen;
}

Integers choices_of(const Route& op, Index token) {
  return op.choices.subspan(token * op.rule.chosen, op.rule.chosen);
}

double divisor(const Route& op, const Numbers& scores, Index token) {
  if (!op.rule.renormalize) return 1;
  double sum = op.rule.scores == RoutingRule::Scores::Sigmoid ? kRoutingSumPadding : 0;
  for (const Index e : choices_of(op, token)) sum += scores[e];
  return sum;
}

double factor_of(const Route& op, Index expert) {
  return op.rule.scale * (op.expert_scales ? get(op.expert_scales, 0, expert) : 1);
}

}  // namespace

void ExpertLoops::run(const Route& op) {
  for (Index token = 0; token < op.logits.rows; ++token) {
    const Integers choices = choices_of(op, token);
    std::ranges::transform(choose(op, token), choices.begin(),
                           [](Index e) { return static_cast<std::int32_t>(e); });
    const Numbers scores = scores_of(op, token);
    const double sum = divisor(op, scores, token);
    for (Index slot = 0; slot < op.rule.chosen; ++slot) {
      set(op.weights, token, slot, scores[choices[slot]] / sum * factor_of(op, choices[slot]));
    }
  }
}

void ExpertLoops::run(const RouteBackward& op) {
  const Route& route = op.forward;
  for (Index token = 0; token < route.logits.rows; ++token) {
    const Integers choices = choices_of(route, token);
    const Numbers scores = scores_of(route, token);
    const double sum = divisor(route, scores, token);
    Numbers gradient(scores.size());
    for (Index slot = 0; slot < route.rule.chosen; ++slot) {
      const Index e = choices[slot];
      const double dweight = get(op.dweights, token, slot);
      const double dprob = dweight * factor_of(route, e);
      gradient[e] += dprob / sum;
      for (const Index other : route.rule.renormalize ? choices : Integers{}) {
        gradient[other] -= dprob * scores[e] / (sum * sum);
      }
      if (op.dexpert_scales) {
        set(op.dexpert_scales, 0, e, dweight * route.rule.scale * scores[e] / sum, true);
      }
    }
    const bool sigmoid = route.rule.scores == RoutingRule::Scores::Sigmoid;
    if (!sigmoid) gradient = through_softmax(scores, gradient);
    for (Index e = 0; e < route.rule.experts; ++e) {
      set(op.dlogits, token, e, gradient[e] * (sigmoid ? scores[e] * (1 - scores[e]) : 1));
    }
  }
}

void ExpertLoops::run(const TallyBalance& op) {
  for (Index i = 0; i < std::ssize(op.spans); ++i) {
    for (Index token = op.spans[i].begin; token < op.spans[i].begin + op.spans[i].length; ++token) {
      const Numbers logits = row_of(op.logits, token);
      for (const Index e : best_places(logits, op.chosen)) set(op.counts, i, e, 1, true);
      const Numbers probs = softmax(logits);
      for (Index e = 0; e < op.logits.cols; ++e) set(op.probabilities, i, e, probs[e], true);
    }
  }
}

void ExpertLoops::run(const BalanceGradient& op) {
  for (Index i = 0; i < std::ssize(op.spans); ++i) {
    const Span& span = op.spans[i];
    for (Index token = span.begin; token < span.begin + span.length; ++token) {
      const Numbers gradient =
          through_softmax(softmax(row_of(op.logits, token)), row_of(op.counts, i));
      for (Index e = 0; e < op.logits.cols; ++e) {
        set(op.dlogits, token, e, op.scale * gradient[e] / static_cast<double>(span.length), true);
      }
    }
  }
}

void ExpertLoops::run(const Dispatch& op) {
  std::int32_t row = 0;
  for (Index expert = 0; expert < op.rows.experts(); ++expert) {
    op.rows.starts[expert] = row;
    for (Index slot = 0; slot < std::ssize(op.choices); ++slot) {
      if (op.choices[slot] != expert) continue;
      const Index token = slot / op.weights.cols;
      op.rows.tokens[row] = static_cast<std::int32_t>(token);
      set(op.rows.weights, row, 0, get(op.weights, token, slot % op.weights.cols));
      op.rows.places[slot] = row++;
    }
  }
  op.rows.starts.back() = row;
}

void ExpertLoops::run(const Combine& op) {
  for (Index token = 0; token < op.out.rows; ++token) {
    for (Index col = 0; col < op.out.cols; ++col) {
      double sum = 0;
      for (Index slot = 0; slot < op.chosen(); ++slot) {
        const double value = get(op.rows, place_of(op.places, token * op.chosen() + slot), col);
        sum += (op.weights ? get(op.weights, token, slot) : 1) * value;
      }
      set(op.out, token, col, sum, op.accumulate);
    }
  }
}

void ExpertLoops::run(const CombineGradient& op) {
  const bool plane = op.strategy == MoeCombineGradientStrategy::Plane;
  const Index lanes = plane ? CombineGradient::kPlaneLanes : 1;
  for (Index slot = 0; slot < op.rows.rows; ++slot) {
    const Index token = slot / op.dweights.cols;
    std::array<float, CombineGradient::kPlaneLanes> sums{};
    for (Index col = 0; col < op.dy.cols; ++col) {
      sums[col % lanes] = std::fma(static_cast<float>(get(op.dy, token, col)),
                                   static_cast<float>(get(op.rows, place_of(op.places, slot), col)),
                                   sums[col % lanes]);
    }
    for (Index apart = lanes / 2; apart > 0; apart /= 2) {
      for (Index lane = 0; lane < apart; ++lane) sums[lane] += sums[lane + apart];
    }
    set(op.dweights, token, slot % op.dweights.cols, sums[0]);
  }
}

}  // namespace graft::reference
