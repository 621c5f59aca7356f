#include <cmath>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

/// Advances both moments of weight `i`, and returns the direction of its step.
double adam_direction(const Update& op, Index i, double gradient) {
  const double first = op.beta1 * get(op.first_moment, 0, i) + (1 - op.beta1) * gradient;
  const double second =
      op.beta2 * get(op.second_moment, 0, i) + (1 - op.beta2) * gradient * gradient;
  set(op.first_moment, 0, i, first);
  set(op.second_moment, 0, i, second);
  const double mean = first / (1 - std::pow(op.beta1, op.step));
  const double mean_square = second / (1 - std::pow(op.beta2, op.step));
  return mean / (std::sqrt(mean_square) + op.epsilon);
}

}  // namespace

void Loops::run(const SumSquares& op) {
  double sum = 0;
  for (Index i = 0; i < op.values.cols; ++i) sum += std::pow(get(op.values, 0, i), 2);
  set(op.sum, 0, 0, sum);
}

void Loops::run(const Update& op) {
  for (Index i = 0; i < op.weights.cols; ++i) {
    const double weight = get(op.weights, 0, i);
    const double gradient = get(op.gradient, 0, i) * op.gradient_scale;
    const double direction = op.first_moment ? adam_direction(op, i, gradient) : gradient;
    set(op.weights, 0, i, weight - op.learning_rate * (direction + op.weight_decay * weight));
    set(op.gradient, 0, i, 0);
  }
}

}  // namespace graft::reference
