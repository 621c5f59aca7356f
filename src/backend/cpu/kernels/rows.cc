#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/rows.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

void blend(Row from, float scale, Row to, float keep, Index count) {
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    Floats values = splat(scale) * load(from, at, extent);
    if (keep != 0) values = hn::MulAdd(splat(keep), load(to, at, extent), values);
    store(values, to, at, extent);
  });
}

void add_products(Row left, Row right, Row sums, Index count) {
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    store(hn::MulAdd(load(left, at, extent), load(right, at, extent), load(sums, at, extent)), sums,
          at, extent);
  });
}

float dot(Row left, Row right, Index count) {
  Floats sums = splat(0);
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    sums = hn::MulAdd(load(left, at, extent), load(right, at, extent), sums);
  });
  return sum_of(sums);
}

void norm(const Norm& op, Index row) {
  const Index width = op.width();
  const Floats offset = splat(op.offset);
  const bool accumulate = op.accumulate;
  for (Index col = 0; col < op.x.cols; col += width) {
    const Index own = op.group > 0 ? col : 0;
    const Row weight = f32_row(op.weight.at(0, own));
    const Row bias = f32_row(row_of(op.bias, 0, own).data);
    const Row x = row_of(op.x, row, col);
    const Row y = row_of(op.y, row, col);
    const Row normalized = row_of(op.normalized, row, col);
    Floats mean = splat(0);
    if (op.centered) {
      for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA { mean += load(x, at, extent); });
      mean = splat(sum_of(mean) / static_cast<float>(width));
    }
    Floats squares = splat(0);
    for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats deviation = pad(load(x, at, extent) - mean, extent, 0);
      squares = hn::MulAdd(deviation, deviation, squares);
    });
    const float inverse = 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + op.epsilon);
    if (normalized) op.inverse_deviation.floats(row)[col / width] = inverse;
    for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats unit = (load(x, at, extent) - mean) * splat(inverse);
      if (normalized) store(unit, normalized, at, extent);
      Floats shift = bias ? load(bias, at, extent) : splat(0);
      if (accumulate) shift += load(y, at, extent);
      store(hn::MulAdd(unit, offset + load(weight, at, extent), shift), y, at, extent);
    });
  }
}

void norm_backward(const NormBackward& op, Index row) {
  const Index width = op.width();
  const Floats offset = splat(op.offset);
  const bool accumulate = op.accumulate;
  for (Index col = 0; col < op.dy.cols; col += width) {
    const Row weight = f32_row(op.weight.at(0, op.group > 0 ? col : 0));
    const Row dy = row_of(op.dy, row, col);
    const Row unit = row_of(op.normalized, row, col);
    const Row dx = row_of(op.dx, row, col);
    Floats sums = splat(0);
    Floats products = splat(0);
    for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats dunit = load(dy, at, extent) * (offset + load(weight, at, extent));
      sums += dunit;
      products = hn::MulAdd(dunit, load(unit, at, extent), products);
    });
    const Floats mean = splat(op.centered ? sum_of(sums) / static_cast<float>(width) : 0);
    const Floats along = splat(sum_of(products) / static_cast<float>(width));
    const Floats inverse = splat(op.inverse_deviation.floats(row)[col / width]);
    for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats centered =
          hn::MulSub(load(dy, at, extent), offset + load(weight, at, extent), mean);
      const Floats across = hn::NegMulAdd(along, load(unit, at, extent), centered);
      const Floats before = accumulate ? load(dx, at, extent) : splat(0);
      store(hn::MulAdd(inverse, across, before), dx, at, extent);
    });
  }
}

// Spreads the table so that each column has its own cosine and signed sine, for all heads to use.
void rope_interleaved(const Rope& op, Index row) {
  static_assert(kLanes % 2 == 0, "a pair lies within one vector");
  constexpr Index kChunk = 256;
  const Index pairs = op.table.cols / 2;
  const float* table = op.table.floats(row);
  const float direction = op.inverse ? -op.magnitude : op.magnitude;
  for (Index first = 0; first < op.table.cols; first += kChunk) {
    const Index count = std::min(kChunk, op.table.cols - first);
    float cosines[kChunk];
    float sines[kChunk];
    for (Index i = 0; i < count / 2; ++i) {
      cosines[2 * i] = cosines[2 * i + 1] = op.magnitude * table[first / 2 + i];
      sines[2 * i + 1] = direction * table[pairs + first / 2 + i];
      sines[2 * i] = -sines[2 * i + 1];
    }
    for (Index col = op.first_col + first; col < op.x.cols; col += op.head_size) {
      const Row head = row_of(op.x, row, col);
      for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
        const Floats own = load(head, at, extent);
        const Floats kept = own * load(f32_row(cosines), at, extent);
        const Floats partners = hn::Reverse2(FloatTag(), own);
        store(hn::MulAdd(partners, load(f32_row(sines), at, extent), kept), head, at, extent);
      });
    }
  }
}

void rope_halves(const Rope& op, Index row) {
  const Index pairs = op.table.cols / 2;
  const Row table = f32_row(op.table.at(row));
  const Floats magnitude = splat(op.magnitude);
  const Floats direction = splat(op.inverse ? -op.magnitude : op.magnitude);
  for (Index col = op.first_col; col < op.x.cols; col += op.head_size) {
    const Row head = row_of(op.x, row, col);
    for_vectors(pairs, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats cosine = magnitude * load(table, at, extent);
      const Floats sine = direction * load(table, pairs + at, extent);
      const Floats first = load(head, at, extent);
      const Floats second = load(head, pairs + at, extent);
      store(hn::NegMulAdd(second, sine, first * cosine), head, at, extent);
      store(hn::MulAdd(first, sine, second * cosine), head, pairs + at, extent);
    });
  }
}

void rope(const Rope& op, Index row) { (op.interleaved ? rope_interleaved : rope_halves)(op, row); }

// To 3e-7 of the result, keeping NaN. Near 0 the exponentials would cancel, so a series serves.
HWY_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = splat(-1382.0F / 155925);
  series = hn::MulAdd(series, square, splat(62.0F / 2835));
  series = hn::MulAdd(series, square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  const Floats small = exp2(hn::Abs(x) * splat(-2 * kLog2E));
  const Floats far = hn::CopySignToAbs((splat(1) - small) / (splat(1) + small), x);
  return hn::IfThenElse(hn::Abs(x) < splat(0.4F), hn::MulAdd(series * square, x, x), far);
}

HWY_INLINE Point silu(Floats x) {
  const Point gate = sigmoid(x);
  return {x * gate.value, hn::MulAdd(x, gate.slope, gate.value)};
}

// Its tanh form is x * sigmoid(z), with z = x * (linear + cubic * x^2).
HWY_INLINE Point gelu(Floats x) {
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Floats cubic = splat(kLinear * 0.044715F) * x * x;
  const Point gate = sigmoid(x * (splat(kLinear) + cubic));
  // Where the sigmoid is flat, dz/dx may have overflowed.
  const Floats dz =
      hn::IfThenZeroElse(gate.slope == splat(0), hn::MulAdd(splat(3), cubic, splat(kLinear)));
  return {x * gate.value, hn::MulAdd(x * gate.slope, dz, gate.value)};
}

void activation(const Activation& op, Index row) {
  const Row x = row_of(op.x, row);
  const Row up = row_of(op.up, row);
  const Row y = row_of(op.y, row);
  const auto apply = [&](const auto& function) GRAFT_LAMBDA {
    for_vectors(op.x.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
      read_ahead(x, at);
      if (up) read_ahead(up, at);
      const Floats value = function(load(x, at, extent));
      store(up ? value * load(up, at, extent) : value, y, at, extent);
    });
  };
  if (op.function == Nonlinearity::SoftCap) {
    const Floats cap = splat(op.soft_cap);
    const Floats inverse = splat(1 / op.soft_cap);
    apply([&](Floats values) GRAFT_LAMBDA { return cap * tanh(values * inverse); });
  } else if (op.function == Nonlinearity::Sigmoid) {
    apply([](Floats values) GRAFT_LAMBDA { return sigmoid(values).value; });
  } else if (op.function == Nonlinearity::Silu) {
    apply([](Floats values) GRAFT_LAMBDA { return silu(values).value; });
  } else {
    apply([](Floats values) GRAFT_LAMBDA { return gelu(values).value; });
  }
}

void activation_backward(const ActivationBackward& op, Index row) {
  const Row x = row_of(op.x, row);
  const Row up = row_of(op.up, row);
  const Row dy = row_of(op.dy, row);
  const Row dx = row_of(op.dx, row);
  const Row dup = row_of(op.dup, row);
  const auto apply = [&](const auto& function) GRAFT_LAMBDA {
    for_vectors(op.x.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
      read_ahead(x, at);
      if (up) read_ahead(up, at);
      const Point point = function(load(x, at, extent));
      Floats gradient = load(dy, at, extent);
      if (up) {
        const Floats factor = load(up, at, extent);
        store(gradient * point.value, dup, at, extent);
        gradient *= factor;
      }
      store(gradient * point.slope, dx, at, extent);
    });
  };
  if (op.function == Nonlinearity::Sigmoid) {
    apply([](Floats values) GRAFT_LAMBDA { return sigmoid(values); });
  } else if (op.function == Nonlinearity::Silu) {
    apply([](Floats values) GRAFT_LAMBDA { return silu(values); });
  } else {
    apply([](Floats values) GRAFT_LAMBDA { return gelu(values); });
  }
}

void dropout(const Dropout& op, Index row) {
  constexpr Index kChunk = 256;
  const std::uint64_t key = op.row_key(row);
  const Floats scale = splat(1 / (1 - op.rate));
  for (Index col = 0; col < op.from.cols; col += kChunk) {
    const Index count = std::min(kChunk, op.from.cols - col);
    std::int32_t kept[kChunk];
    for (Index i = 0; i < round_up(count, kLanes); ++i) kept[i] = op.keeps(key, col + i) ? -1 : 0;
    const Row from = row_of(op.from, row, col);
    const Row to = row_of(op.to, row, col);
    for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats values = hn::And(load(f32_row(kept), at), scale * load(from, at, extent));
      store(op.accumulate ? values + load(to, at, extent) : values, to, at, extent);
    });
  }
}

void update(const Update& op, Index first, Index count) {
  const auto constant = [](double value) GRAFT_LAMBDA { return splat(static_cast<float>(value)); };
  const Row weights = f32_row(op.weights.at(0, first));
  const Row gradients = f32_row(op.gradient.at(0, first));
  const Row means = f32_row(row_of(op.first_moment, 0, first).data);
  const Row squares = f32_row(row_of(op.second_moment, 0, first).data);
  const auto step = static_cast<double>(op.step);
  const Floats clip = splat(op.gradient_scale);
  const Floats decay = constant(1 - op.learning_rate * op.weight_decay);
  const Floats rate = constant(op.learning_rate / (means ? 1 - std::pow(op.beta1, step) : 1));
  const Floats root_of_bias = constant(std::sqrt(1 - std::pow(op.beta2, step)));
  const Floats mean_share = constant(1 - op.beta1);
  const Floats square_share = constant(1 - op.beta2);
  const Floats beta2 = constant(op.beta2);
  const Floats epsilon = constant(op.epsilon);
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    Floats direction = clip * load(gradients, at, extent);
    if (means) {
      const Floats old_mean = load(means, at, extent);
      const Floats mean = hn::MulAdd(mean_share, direction - old_mean, old_mean);
      const Floats square =
          hn::MulAdd(square_share * direction, direction, beta2 * load(squares, at, extent));
      store(mean, means, at, extent);
      store(square, squares, at, extent);
      direction = mean / (hn::Sqrt(square) / root_of_bias + epsilon);
    }
    store(hn::NegMulAdd(rate, direction, decay * load(weights, at, extent)), weights, at, extent);
    store(splat(0), gradients, at, extent);
  });
}

RowKernels make_row_kernels() {
  return {blend,      add_products,        dot,     norm,  norm_backward, rope,
          activation, activation_backward, dropout, update};
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

RowKernels row_kernels(Isa isa) { return GRAFT_BUILD_FOR(isa, make_row_kernels)(); }

}  // namespace graft::cpu
#endif
