#include <cmath>
#include <numbers>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

struct ValueAndSlope {
  double value;
  double slope;
};

ValueAndSlope evaluate(Nonlinearity function, double x) {
  const double sigmoid = 1 / (1 + std::exp(-x));
  if (function == Nonlinearity::Sigmoid) return {sigmoid, sigmoid * (1 - sigmoid)};
  if (function == Nonlinearity::Silu) return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
  constexpr double kCubic = 0.044715;
  const double factor = std::sqrt(2 / std::numbers::pi);
  const double tanh = std::tanh(factor * (x + kCubic * x * x * x));
  const double dtanh = (1 - tanh * tanh) * factor * (1 + 3 * kCubic * x * x);
  return {x * (1 + tanh) / 2, (1 + tanh + x * dtanh) / 2};
}

}  // namespace

void Loops::run(const Activation& op) {
  for (Index row = 0; row < op.x.rows; ++row) {
    for (Index col = 0; col < op.x.cols; ++col) {
      const double up = op.up ? get(op.up, row, col) : 1;
      const double x = get(op.x, row, col);
      const double value = op.function == Nonlinearity::SoftCap
                               ? op.soft_cap * std::tanh(x / op.soft_cap)
                               : evaluate(op.function, x).value;
      set(op.y, row, col, value * up);
    }
  }
}

void Loops::run(const ActivationBackward& op) {
  for (Index row = 0; row < op.x.rows; ++row) {
    for (Index col = 0; col < op.x.cols; ++col) {
      const auto [value, slope] = evaluate(op.function, get(op.x, row, col));
      const double up = op.up ? get(op.up, row, col) : 1;
      const double dy = get(op.dy, row, col);
      set(op.dx, row, col, dy * up * slope);
      if (op.dup) set(op.dup, row, col, dy * value);
    }
  }
}

void Loops::run(const Dropout& op) {
  for (Index row = 0; row < op.from.rows; ++row) {
    const std::uint64_t key = op.row_key(row);
    for (Index col = 0; col < op.from.cols; ++col) {
      const double value = op.keeps(key, col) ? get(op.from, row, col) / (1.0 - op.rate) : 0;
      set(op.to, row, col, value, op.accumulate);
    }
  }
}

}  // namespace graft::reference
