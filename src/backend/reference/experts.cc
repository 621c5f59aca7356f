#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/reference/expert_loops.h"

namespace graft::reference {
namespace {

// One row in the compute type.
class Vector {
 public:
  Vector(DType type, Index size) : type_(type), size_(size), bytes_(storage_bytes(type, size)) {}

  Matrix matrix() { return Matrix::dense(bytes_.data(), type_, 1, size_); }

 private:
  DType type_;
  Index size_;
  std::vector<std::byte> bytes_;
};

// Takes one row at a time through one expert, with the plain loops of the other operations.
class OneExpert {
 public:
  OneExpert(const Experts& op, Index expert, Backend& loops)
      : op_(op), expert_(expert), loops_(loops) {}

  void forward(Index row) {
    Vector x = input(row);
    Vector spare = vector(2 * op_.down.inputs());
    const Matrix wide = op_.wide ? op_.wide.row_range(row, 1) : spare.matrix();
    linear(op_.gate_up, row, x.matrix(), wide);
    linear(op_.down, row, gated(wide).matrix(), op_.out.row_range(row, 1));
  }

  void backward(Index row, const ExpertsBackward& back) {
    const Matrix wide = op_.wide.row_range(row, 1);
    Vector dout = weighted(back.dy, row, !op_.weights_input);
    Vector dgated = vector(wide.cols / 2);
    Vector dwide = vector(wide.cols);
    linear_backward(op_.down, row, gated(wide).matrix(), dout.matrix(), dgated.matrix());
    gate_backward(wide, dgated.matrix(), dwide.matrix());
    linear_backward(op_.gate_up, row, input(row).matrix(), dwide.matrix(),
                    back.drows.row_range(row, 1));
  }

 private:
  Vector vector(Index size) const { return {op_.x.type, size}; }
  Vector input(Index row) { return weighted(op_.x, row, op_.weights_input); }

  Vector weighted(const Matrix& tokens, Index row, bool weigh) {
    Vector result = vector(tokens.cols);
    loops_.run(Copy{.from = tokens.row_range(op_.rows.tokens[row], 1),
                    .to = result.matrix(),
                    .scale = weigh ? *op_.rows.weights.floats(row) : 1});
    return result;
  }

  void multiply(const Gemm& gemm) { loops_.run(Matmul{{&gemm, 1}}); }

  Parameter own(const Parameter& all) const {
    const Index rows = all.value.rows / op_.rows.experts();
    return all.row_range(expert_ * rows, rows);
  }

  std::span<const Parameter> own_parts(const ExpertLayer& layer) const {
    const Index each = std::ssize(layer.parts) / op_.rows.experts();
    return layer.parts.subspan(expert_ * each, each);
  }

  void linear(const ExpertLayer& layer, Index row, const Matrix& x, const Matrix& y) {
    Vector spare = vector(layer.rank());
    const Matrix u = layer.u ? layer.u.row_range(row, 1) : spare.matrix();
    if (layer.a.value) {
      multiply(Gemm{.out = u, .alpha = layer.scale}.add(
          x, own(layer.a).row_range(0, layer.rank()).value.transposed()));
    }
    Index first = 0;
    for (const Parameter& part : own_parts(layer)) {
      const Index count = part.value.rows;
      Gemm gemm{.out = y.col_range(first, count),
                .bias = own(layer.bias).value.col_range(first, count)};
      gemm.add(x, part.value.transposed());
      if (layer.a.value) gemm.add(u, own(layer.b).value.row_range(first, count).transposed());
      multiply(gemm);
      first += count;
    }
  }

  void linear_backward(const ExpertLayer& layer, Index row, const Matrix& x, const Matrix& dy,
                       const Matrix& dx) {
    const auto add_outer = [&](const Parameter& to, const Matrix& left, const Matrix& right) {
      if (!to.trains()) return;
      multiply(Gemm{.out = to.gradient, .accumulate = true}.add(left.transposed(), right));
    };
    Gemm dx_sum{.out = dx};
    Index first = 0;
    for (const Parameter& part : own_parts(layer)) {
      dx_sum.add(dy.col_range(first, part.value.rows), part.value);
      add_outer(part, dy.col_range(first, part.value.rows), x);
      first += part.value.rows;
    }
    if (layer.bias.trains()) loops_.run(ColumnSums{dy, own(layer.bias).gradient});
    Vector du = vector(layer.rank());
    if (layer.a.value) {
      multiply(Gemm{.out = du.matrix(), .alpha = layer.scale}.add(dy, own(layer.b).value));
      add_outer(own(layer.b), dy, layer.u.row_range(row, 1));
      add_outer(own(layer.a).row_range(0, layer.rank()), du.matrix(), x);
      dx_sum.add(du.matrix(), own(layer.a).row_range(0, layer.rank()).value);
    }
    if (dx) multiply(dx_sum);
  }

  // The clamped gate at one pair of columns.
  struct Clamped {
    Index gate_col;
    Index up_col;
    double value;
    double gate_slope;
    double up_slope;
  };

  Clamped clamped(const Matrix& wide, Index i) const {
    const double limit = op_.gate.limit;
    const Index gate_col = op_.gate.interleaved ? 2 * i : i;
    const Index up_col = gate_col + (op_.gate.interleaved ? 1 : wide.cols / 2);
    const double raw_gate = get(wide, 0, gate_col);
    const double raw_up = get(wide, 0, up_col);
    const double gate = std::min(raw_gate, limit);
    const double up = std::clamp(raw_up, -limit, limit) + 1;
    const double sigmoid = 1 / (1 + std::exp(-op_.gate.sharpness * gate));
    const double slope = sigmoid * (1 + op_.gate.sharpness * gate * (1 - sigmoid));
    return {gate_col, up_col, gate * sigmoid * up, raw_gate > limit ? 0 : slope * up,
            std::abs(raw_up) > limit ? 0 : gate * sigmoid};
  }

  Vector gated(const Matrix& wide) {
    const Index width = wide.cols / 2;
    Vector result = vector(width);
    if (op_.gate.limit == 0) {
      loops_.run(Activation{op_.gate.function, wide.col_range(0, width),
                            wide.col_range(width, width), result.matrix()});
      return result;
    }
    for (Index i = 0; i < width; ++i) set(result.matrix(), 0, i, clamped(wide, i).value);
    return result;
  }

  void gate_backward(const Matrix& wide, const Matrix& dy, const Matrix& dwide) {
    const Index width = dy.cols;
    if (op_.gate.limit == 0) {
      loops_.run(ActivationBackward{op_.gate.function, wide.col_range(0, width),
                                    wide.col_range(width, width), dy, dwide.col_range(0, width),
                                    dwide.col_range(width, width)});
      return;
    }
    for (Index i = 0; i < width; ++i) {
      const Clamped point = clamped(wide, i);
      set(dwide, 0, point.gate_col, get(dy, 0, i) * point.gate_slope);
      set(dwide, 0, point.up_col, get(dy, 0, i) * point.up_slope);
    }
  }

  const Experts& op_;
  Index expert_;
  Backend& loops_;
};

template <class Body>
void for_each_row(const Experts& op, DType compute, const Body& body) {
  Loops loops(compute);
  for (Index expert = 0; expert < op.rows.experts(); ++expert) {
    OneExpert one(op, expert, loops);
    for (Index row = op.rows.starts[expert]; row < op.rows.starts[expert + 1]; ++row)
      body(one, row);
  }
}

}  // namespace

void ExpertLoops::run(const Experts& op) {
  for_each_row(op, compute_, [](OneExpert& expert, Index row) { expert.forward(row); });
}

void ExpertLoops::run(const ExpertsBackward& op) {
  for_each_row(op.forward, compute_,
               [&](OneExpert& expert, Index row) { expert.backward(row, op); });
}

std::shared_ptr<ExpertOperations> make_experts(DType compute) {
  return std::make_shared<ExpertLoops>(compute);
}

}  // namespace graft::reference
