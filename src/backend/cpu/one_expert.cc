#include "backend/cpu/one_expert.h"

#include <array>

namespace graft::cpu {
namespace {

// Each run packs the weights anew, which at this many rows costs a few percent.
constexpr Index kRunRows = 384;
constexpr Index kLineBytes = 64;

// Rows that are a multiple of 4 KB apart would all fall into the same sets of the first cache.
Index padded_cols(DType type, Index cols) {
  return round_up(cols, kLineBytes) + kLineBytes / float_bytes(type, 1);
}

// One expert's part of a layer.
struct Layer {
  Layer(const ExpertLayer& all, Index experts, Index expert)
      : scale(all.scale), low_precision(all.low_precision) {
    const auto own = [&](const Parameter& stacked) {
      const Index rows = stacked.value.rows / experts;
      return stacked.row_range(expert * rows, rows);
    };
    const Index each = std::ssize(all.parts) / experts;
    parts = all.parts.subspan(expert * each, each);
    bias = own(all.bias);
    a = own(all.a).row_range(0, all.rank());
    b = own(all.b);
  }

  std::span<const Parameter> parts;
  Parameter bias;
  Parameter a;
  Parameter b;
  float scale;
  bool low_precision;
};

// Some consecutive rows of one expert.
class Run {
 public:
  Run(const Crew& crew, const Experts& op, Index expert, Index first, Index count)
      : crew_(crew),
        op_(op),
        gate_up_(op.gate_up, op.rows.experts(), expert),
        down_(op.down, op.rows.experts(), expert),
        first_(first),
        count_(count),
        free_(crew.memory) {}

  void forward() {
    const Matrix wide = kept_or_spare(op_.wide, 2 * op_.down.inputs());
    linear(gate_up_, gather(op_.x, op_.weights_input),
           kept_or_spare(op_.gate_up.u, op_.gate_up.rank()), wide);
    linear(down_, gate(wide), kept_or_spare(op_.down.u, op_.down.rank()), own(op_.out));
  }

  void backward(const ExpertsBackward& back) {
    const Matrix wide = own(op_.wide);
    const bool goes_on = back.drows || op_.gate_up.trains();
    const Matrix dgated = goes_on ? take(wide.cols / 2) : Matrix{};
    const Matrix dout = gather(back.dy, !op_.weights_input);
    linear_backward(down_, op_.down.reads_input() ? gate(wide) : Matrix{}, own(op_.down.u), dout,
                    dgated);
    if (!goes_on) return;
    const Matrix dwide = gate_backward(wide, dgated);
    const Matrix x = op_.gate_up.reads_input() ? gather(op_.x, op_.weights_input, dout) : Matrix{};
    linear_backward(gate_up_, x, own(op_.gate_up.u), dwide, own(back.drows));
  }

 private:
  Matrix own(const Matrix& all) const { return all.row_range(first_, count_); }
  Matrix kept_or_spare(const Matrix& all, Index cols) { return all ? own(all) : take(cols); }

  Matrix take(Index cols) {
    const Matrix rows = Matrix::dense(free_, op_.x.type, count_, padded_cols(op_.x.type, cols));
    free_ = rows.at(count_);
    return rows.col_range(0, cols);
  }

  Matrix gather(const Matrix& tokens, bool weigh, Matrix to = {}) {
    if (!to) to = take(tokens.cols);
    crew_.backend.run(Copy{.from = tokens,
                           .to = to,
                           .from_rows = op_.rows.tokens.subspan(first_, count_),
                           .row_scales = weigh ? own(op_.rows.weights) : Matrix{}});
    return to;
  }

  Gemm& add(const Gemm& gemm) { return gemms_.at(pending_++) = gemm; }

  void multiply() {
    if (pending_ > 0) crew_.backend.run(Matmul{std::span(gemms_).first(pending_)});
    pending_ = 0;
  }

  void linear(const Layer& layer, const Matrix& x, const Matrix& u, const Matrix& y) {
    if (layer.a.value) add({.out = u, .alpha = layer.scale}).add(x, layer.a.value.transposed());
    multiply();
    Index first = 0;
    for (const Parameter& part : layer.parts) {
      const Index cols = part.value.rows;
      Gemm& gemm =
          add({.out = y.col_range(first, cols), .bias = layer.bias.value.col_range(first, cols)});
      gemm.add(x, part.value.transposed(), layer.low_precision);
      if (layer.a.value) gemm.add(u, layer.b.value.row_range(first, cols).transposed());
      first += cols;
    }
    multiply();
  }

  void linear_backward(const Layer& layer, const Matrix& x, const Matrix& u, const Matrix& dy,
                       const Matrix& dx) {
    const auto add_gradient = [&](const Parameter& to, const Matrix& left, const Matrix& right) {
      if (to.trains()) add({.out = to.gradient, .accumulate = true}).add(left.transposed(), right);
    };
    Gemm dx_sum{.out = dx};
    Index first = 0;
    for (const Parameter& part : layer.parts) {
      const Matrix dpart = dy.col_range(first, part.value.rows);
      add_gradient(part, dpart, x);
      dx_sum.add(dpart, part.value, layer.low_precision);
      first += dpart.cols;
    }
    if (layer.bias.trains()) crew_.backend.run(ColumnSums{dy, layer.bias.gradient});
    if (layer.a.value && (dx || layer.a.trains())) {
      const Matrix du = take(u.cols);
      add({.out = du, .alpha = layer.scale}).add(dy, layer.b.value);
      add_gradient(layer.b, dy, u);
      multiply();
      add_gradient(layer.a, du, x);
      dx_sum.add(du, layer.a.value);
    }
    if (dx) add(dx_sum);
    multiply();
  }

  void each_row(const ClampedGate& op, void (*kernel)(const ClampedGate&, Index)) const {
    if (crew_.workers != nullptr) {
      crew_.workers->for_rows(count_, op.wide.cols, [&](Index row) { kernel(op, row); });
      return;
    }
    for (Index row = 0; row < count_; ++row) kernel(op, row);
  }

  Matrix gate(const Matrix& wide) {
    const Index width = wide.cols / 2;
    const Matrix y = take(width);
    if (op_.gate.limit > 0) {
      each_row({op_.gate, wide, y}, crew_.kernels.clamped_gate);
    } else {
      crew_.backend.run(
          Activation{op_.gate.function, wide.col_range(0, width), wide.col_range(width, width), y});
    }
    return y;
  }

  Matrix gate_backward(const Matrix& wide, const Matrix& dy) {
    const Index width = dy.cols;
    const Matrix dwide = take(wide.cols);
    if (op_.gate.limit > 0) {
      each_row({op_.gate, wide, dy, dwide}, crew_.kernels.clamped_gate_backward);
    } else {
      crew_.backend.run(ActivationBackward{
          op_.gate.function, wide.col_range(0, width), wide.col_range(width, width), dy,
          dwide.col_range(0, width), dwide.col_range(width, width)});
    }
    return dwide;
  }

  const Crew& crew_;
  const Experts& op_;
  Layer gate_up_;
  Layer down_;
  Index first_;
  Index count_;
  std::byte* free_;
  std::array<Gemm, 4> gemms_;
  std::size_t pending_ = 0;
};

template <class Body>
void for_each_run(const Crew& crew, const Experts& op, Index expert, const Body& body) {
  const Index end = op.rows.starts[expert + 1];
  for (Index first = op.rows.starts[expert]; first < end;) {
    const Index count = ceil_div(end - first, ceil_div(end - first, kRunRows));
    Run run(crew, op, expert, first, count);
    body(run);
    first += count;
  }
}

}  // namespace

Index expert_bytes(const Experts& op) {
  const Index width = op.down.inputs();
  Index cols = 0;
  for (const Index size : {op.x.cols, 2 * width, width, width, op.gate_up.rank(), op.down.rank()}) {
    cols += padded_cols(op.x.type, size);
  }
  return float_bytes(op.x.type, std::min(kRunRows, op.out.rows) * cols);
}

void run_expert(const Crew& crew, const Experts& op, Index expert) {
  for_each_run(crew, op, expert, [](Run& run) { run.forward(); });
}

void run_expert(const Crew& crew, const ExpertsBackward& op, Index expert) {
  for_each_run(crew, op.forward, expert, [&](Run& run) { run.backward(op); });
}

}  // namespace graft::cpu
