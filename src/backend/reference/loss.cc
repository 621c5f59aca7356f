#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

/// One token's softmax state after the last slice.
struct Softmax {
  Softmax(const Matrix& state, Index token)
      : max(get(state, token, SoftmaxState::kMax)),
        others(get(state, token, SoftmaxState::kOthers)),
        label_logit(get(state, token, SoftmaxState::kLabelLogit)),
        total(others + std::exp(label_logit - max)) {}

  double max;
  double others;
  double label_logit;
  double total;
};

}  // namespace

void Loops::run(const FoldLogits& op) {
  const bool starts = op.first_id == 0;
  for (Index token = 0; token < op.logits.rows; ++token) {
    const double old_max = starts ? -std::numeric_limits<double>::infinity()
                                  : get(op.state, token, SoftmaxState::kMax);
    double max = old_max;
    for (Index i = 0; i < op.logits.cols; ++i) max = std::max(max, get(op.logits, token, i));
    const double shrink = std::exp(old_max - max);

    double others = starts ? 0 : get(op.state, token, SoftmaxState::kOthers) * shrink;
    for (Index i = 0; i < op.logits.cols; ++i) {
      const double logit = get(op.logits, token, i);
      const bool is_label = op.first_id + i == op.labels[token];
      const double weight = is_label ? 0 : std::exp(logit - max);
      others += weight;
      if (is_label) set(op.state, token, SoftmaxState::kLabelLogit, logit);
      if (op.weights) set(op.weights, token, i, weight * soft_cap_slope(logit, op.soft_cap));
    }
    set(op.state, token, SoftmaxState::kMax, max);
    set(op.state, token, SoftmaxState::kOthers, others);
    for (Index col = 0; col < op.mixture.cols; ++col) {
      set(op.mixture, token, col, starts ? 0 : get(op.mixture, token, col) * shrink);
    }
  }
}

void Loops::run(const FinishLogprobs& op) {
  for (Index token = 0; token < op.state.rows; ++token) {
    const Softmax softmax(op.state, token);
    set(op.logprobs, token, 0, softmax.label_logit - softmax.max - std::log(softmax.total));
    for (Index col = 0; col < op.mixture.cols; ++col) {
      const double pull = softmax.others * soft_cap_slope(softmax.label_logit, op.soft_cap) *
                          get(op.label_rows, token, col);
      set(op.mixture, token, col,
          op.dlogprobs[token] * (pull - get(op.mixture, token, col)) / softmax.total);
    }
  }
}

void Loops::run(const LogitGradient& op) {
  for (Index token = 0; token < op.logits.rows; ++token) {
    const Softmax softmax(op.state, token);
    for (Index i = 0; i < op.logits.cols; ++i) {
      const bool is_label = op.first_id + i == op.labels[token];
      const double logit = get(op.logits, token, i);
      const double weight = is_label ? -softmax.others : std::exp(logit - softmax.max);
      const double slope = soft_cap_slope(logit, op.soft_cap);
      set(op.dlogits, token, i, -op.dlogprobs[token] * slope * weight / softmax.total);
    }
  }
}

}  // namespace graft::reference
