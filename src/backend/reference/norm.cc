#include <cmath>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {

void Loops::run(const Norm& op) {
  const Index width = op.width();
  for (Index token = 0; token < op.x.rows; ++token) {
    for (Index first = 0; first < op.x.cols; first += width) {
      double mean = 0;
      if (op.centered) {
        for (Index i = 0; i < width; ++i) mean += get(op.x, token, first + i) / width;
      }
      double variance = 0;
      for (Index i = 0; i < width; ++i) {
        variance += std::pow(get(op.x, token, first + i) - mean, 2) / width;
      }
      const double inverse = 1 / std::sqrt(variance + op.epsilon);
      if (op.inverse_deviation) set(op.inverse_deviation, token, first / width, inverse);
      for (Index i = 0; i < width; ++i) {
        const double normalized = (get(op.x, token, first + i) - mean) * inverse;
        const Index own = (first + i) % op.weight.cols;
        const double bias = op.bias ? get(op.bias, 0, own) : 0;
        if (op.normalized) set(op.normalized, token, first + i, normalized);
        set(op.y, token, first + i, normalized * (op.offset + get(op.weight, 0, own)) + bias,
            op.accumulate);
      }
    }
  }
}

void Loops::run(const NormBackward& op) {
  const Index width = op.width();
  std::vector<double> dweight(op.weight.cols);
  std::vector<double> dbias(op.weight.cols);
  for (Index token = 0; token < op.dy.rows; ++token) {
    for (Index first = 0; first < op.dy.cols; first += width) {
      const Index own = first % op.weight.cols;
      const auto dy = [&](Index i) { return get(op.dy, token, first + i); };
      const auto normalized = [&](Index i) { return get(op.normalized, token, first + i); };
      const auto dnormalized = [&](Index i) {
        return dy(i) * (op.offset + get(op.weight, 0, own + i));
      };
      // The norm ignores x's length and, if centered, its mean: dx has no part along either.
      double along_x = 0;
      double along_ones = 0;
      for (Index i = 0; i < width; ++i) {
        along_x += dnormalized(i) * normalized(i) / width;
        if (op.centered) along_ones += dnormalized(i) / width;
        dweight[own + i] += dy(i) * normalized(i);
        dbias[own + i] += dy(i);
      }
      if (!op.dx) continue;
      const double inverse = get(op.inverse_deviation, token, first / width);
      for (Index i = 0; i < width; ++i) {
        const double dx = inverse * (dnormalized(i) - along_ones - along_x * normalized(i));
        set(op.dx, token, first + i, dx, op.accumulate);
      }
    }
  }
  for (Index i = 0; i < op.weight.cols; ++i) {
    if (op.dweight) set(op.dweight, 0, i, dweight[i], true);
    if (op.dbias) set(op.dbias, 0, i, dbias[i], true);
  }
}

}  // namespace graft::reference
