#pragma once

#include "backend/experts.h"
#include "backend/trial.h"

namespace graft::testing {

/// A row of `blank` memory that holds integers. Outputs compare it bit for bit.
inline Integers integers_in(const Matrix& row) {
  return {reinterpret_cast<std::int32_t*>(row.data), static_cast<std::size_t>(row.cols)};
}

inline Matrix memory_of(Integers integers) {
  return Matrix::dense(integers.data(), DType::F32, 1, std::ssize(integers));
}

inline Integers blank_integers(Trial& trial, Index count) {
  return integers_in(trial.blank(DType::F32, 1, count));
}

inline Integers integers_of(Trial& trial, const std::vector<std::int32_t>& values) {
  const Integers integers = blank_integers(trial, std::ssize(values));
  std::ranges::copy(values, integers.begin());
  return integers;
}

inline Route make_route(Trial& trial, const RoutingRule& rule, Index tokens) {
  const Route op{.rule = rule,
                 .logits = trial.blank(DType::F32, tokens, rule.experts),
                 .choices = blank_integers(trial, tokens * rule.chosen),
                 .weights = trial.blank(DType::F32, tokens, rule.chosen)};
  trial.randomize(op.logits, -3, 3);
  return op;
}

inline Dispatch make_dispatch(Trial& trial, const Route& route) {
  const Index rows = std::ssize(route.choices);
  return {route.choices,
          route.weights,
          {blank_integers(trial, route.rule.experts + 1), blank_integers(trial, rows),
           trial.blank(DType::F32, rows, 1), blank_integers(trial, rows)}};
}

}  // namespace graft::testing
