#pragma once

#include <algorithm>
#include <cmath>

#include "backend/trial.h"

namespace graft::testing {

/// Expects `gradient` to be that of sum(output * doutput) at `input`.
inline void expect_gradient(FunctionRef<void()> forward, const Matrix& output,
                            const Matrix& doutput, const Matrix& input, const Matrix& gradient) {
  // A central difference errs by about step^2 from the curvature, and by 2^-24 / step for each
  // rounded output. Both are near 2e-5 here.
  constexpr float kStep = 0x1p-8F;
  constexpr double kTolerance = 2e-4;
  const auto objective = [&](Index row, Index col, float value) {
    set(input, row, col, value);
    forward();
    double sum = 0;
    for (Index i = 0; i < output.rows; ++i) {
      for (Index j = 0; j < output.cols; ++j) sum += double{get(output, i, j)} * get(doutput, i, j);
    }
    return sum;
  };
  double largest = 0;
  for (Index row = 0; row < input.rows; ++row) {
    for (Index col = 0; col < input.cols; ++col) {
      const float value = get(input, row, col);
      const double rise = objective(row, col, value + kStep) - objective(row, col, value - kStep);
      set(input, row, col, value);
      ASSERT_NEAR(get(gradient, row, col), rise / (2 * kStep), kTolerance) << row << ", " << col;
      largest = std::max(largest, std::abs(rise / (2 * kStep)));
    }
  }
  EXPECT_GT(largest, 100 * kTolerance) << "the gradient is too small to be tested";
}

}  // namespace graft::testing
