#include <numeric>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

using Rows = std::vector<std::vector<double>>;

/// Appends each row of `factor`, rounded to the compute type, to the same row of `rows`.
void append_columns(Rows& rows, const Matrix& factor, DType compute) {
  for (Index row = 0; row < factor.rows; ++row) {
    for (Index col = 0; col < factor.cols; ++col) {
      const auto value = static_cast<float>(get(factor, row, col));
      rows[row].push_back(compute == DType::BF16 ? bf16_to_f32(f32_to_bf16(value)) : value);
    }
  }
}

void multiply(const Gemm& gemm, DType compute) {
  // A sum of GEMMs is one GEMM of the factors laid end to end.
  Rows left(gemm.out.rows);
  Rows right(gemm.out.cols);
  for (const Term& term : gemm.terms()) {
    append_columns(left, term.a, compute);
    append_columns(right, term.b.transposed(), compute);
  }
  for (Index i = 0; i < gemm.out.rows; ++i) {
    for (Index j = 0; j < gemm.out.cols; ++j) {
      const double sum = std::inner_product(left[i].begin(), left[i].end(), right[j].begin(), 0.0);
      const double bias = gemm.bias ? get(gemm.bias, 0, j) : 0;
      set(gemm.out, i, j, gemm.alpha * sum + bias, gemm.accumulate);
    }
  }
}

}  // namespace

void Loops::run(const Matmul& op) {
  for (const Gemm& gemm : op.gemms) multiply(gemm, compute_type());
}

void Loops::run(const LowRankUpdates& op) {
  for (const auto& [x, a, b, scale, y] : op.updates) {
    for (Index row = 0; row < x.rows; ++row) {
      std::vector<double> u(a.rows);
      for (Index i = 0; i < a.rows; ++i) {
        for (Index col = 0; col < x.cols; ++col) u[i] += get(x, row, col) * get(a, i, col);
      }
      for (Index col = 0; col < y.cols; ++col) {
        double sum = 0;
        for (Index i = 0; i < a.rows; ++i) sum += u[i] * get(b, col, i);
        set(y, row, col, scale * sum, true);
      }
    }
  }
}

void Loops::run(const Copy& op) {
  for (Index i = 0; i < op.count(); ++i) {
    const Index from = op.from_rows.empty() ? i : op.from_rows[i];
    const Index to = op.to_rows.empty() ? i : op.to_rows[i];
    const double scale = op.scale * (op.row_scales ? get(op.row_scales, i, 0) : 1);
    for (Index col = 0; col < op.to.cols; ++col) {
      set(op.to, to, col, scale * get(op.from, from, col), op.accumulate);
    }
  }
}

void Loops::run(const Fill& op) {
  for (Index row = 0; row < op.to.rows; ++row) {
    for (Index col = 0; col < op.to.cols; ++col) set(op.to, row, col, op.value);
  }
}

void Loops::run(const ColumnSums& op) {
  for (Index col = 0; col < op.from.cols; ++col) {
    double sum = 0;
    for (Index row = 0; row < op.from.rows; ++row) sum += get(op.from, row, col);
    set(op.sums, 0, col, sum, true);
  }
}

}  // namespace graft::reference
