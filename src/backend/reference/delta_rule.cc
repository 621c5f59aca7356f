#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/reference/loops.h"
#include "backend/reference/recurrence.h"

namespace graft::reference {
namespace {

using Vector = std::vector<double>;

double dot(const Vector& left, const Vector& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

Vector scaled(Vector values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

void add(Vector& sums, const Vector& values, double factor = 1) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * values[i];
}

Vector read(const Matrix& m, Index row, Index head, Index size) {
  Vector values(size);
  for (Index i = 0; i < size; ++i) values[i] = get(m, row, head * size + i);
  return values;
}

void write(const Matrix& m, Index row, Index head, const Vector& values) {
  const Index size = std::ssize(values);
  for (Index i = 0; i < size; ++i) set(m, row, head * size + i, values[i]);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double inverse_length(const Vector& x) { return 1 / std::sqrt(dot(x, x) + DeltaRule::kEpsilon); }
Vector unit(const Vector& x) { return scaled(x, inverse_length(x)); }

Vector gradient_before_unit(const Vector& x, Vector gradient) {
  add(gradient, unit(x), -dot(gradient, unit(x)));
  return scaled(gradient, inverse_length(x));
}

// A head's memory, or its gradient.
struct Memory {
  explicit Memory(const DeltaRule& op) : rows(op.key_size, Vector(op.value_size())) {}

  void load(const Matrix& from) {
    for (Index i = 0; i < from.rows; ++i) rows[i] = read(from, i, 0, from.cols);
  }
  void store(const Matrix& to) const {
    for (Index i = 0; i < to.rows; ++i) write(to, i, 0, rows[i]);
  }
  void scale(double factor) {
    for (Vector& row : rows) row = scaled(std::move(row), factor);
  }
  void add_outer(const Vector& key, const Vector& value) {
    for (std::size_t i = 0; i < rows.size(); ++i) add(rows[i], value, key[i]);
  }
  Vector times_key(const Vector& key) const {
    Vector value(rows[0].size());
    for (std::size_t i = 0; i < rows.size(); ++i) add(value, rows[i], key[i]);
    return value;
  }
  Vector times_value(const Vector& value) const {
    Vector key(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) key[i] = dot(rows[i], value);
    return key;
  }

  std::vector<Vector> rows;
};

// What one token gives to one head.
struct Token {
  Token(const DeltaRule& op, Index row, Index head)
      : query_scale(1 / std::sqrt(op.key_size)),
        q(scaled(unit(read(op.q, row, op.key_head(head), op.key_size)), query_scale)),
        k(unit(read(op.k, row, op.key_head(head), op.key_size))),
        v(read(op.v, row, head, op.value_size())),
        strength(sigmoid(get(op.strength, row, head))),
        rate(std::exp(get(op.decay_log, 0, head))),
        decay(get(op.decay, row, head) + get(op.decay_bias, 0, head)),
        log_kept(-rate * softplus(decay)) {}

  void fade(Memory& memory) const { memory.scale(std::exp(log_kept)); }
  Vector error(const Memory& faded) const {
    Vector difference = v;
    add(difference, faded.times_key(k), -1);
    return difference;
  }
  void correct(Memory& faded) const { faded.add_outer(k, scaled(error(faded), strength)); }

  double query_scale;
  Vector q;
  Vector k;
  Vector v;
  double strength;
  double rate;
  double decay;
  double log_kept;
};

// The gradients that several heads or spans add to.
struct Sums {
  /// For each row and key head, at the unit vectors.
  std::vector<Vector> dq;
  std::vector<Vector> dk;
  Vector ddecay_log;
  Vector ddecay_bias;
};

void backward(const DeltaRuleBackward& op, const Span& span, Index head, Sums& sums) {
  const DeltaRule& forward = op.forward;
  std::vector<Memory> faded;
  Memory memory(forward);
  for (Index row = span.begin; row < span.begin + span.length; ++row) {
    const Token token(forward, row, head);
    token.fade(memory);
    faded.push_back(memory);
    token.correct(memory);
  }
  Memory dmemory(forward);
  for (Index row = span.begin + span.length - 1; row >= span.begin; --row) {
    const Token token(forward, row, head);
    const Memory& before = faded[row - span.begin];
    memory = before;
    token.correct(memory);
    const Index place = row * forward.num_k_heads() + forward.key_head(head);

    const Vector dout = read(op.dout, row, head, forward.value_size());
    add(sums.dq[place], memory.times_value(dout), token.query_scale);
    dmemory.add_outer(token.q, dout);

    const Vector error = token.error(before);
    const Vector dcorrection = dmemory.times_key(token.k);
    const Vector derror = scaled(dcorrection, token.strength);
    write(op.dv, row, head, derror);
    set(op.dstrength, row, head, dot(derror, error) * (1 - token.strength));
    add(sums.dk[place], dmemory.times_value(error), token.strength);
    add(sums.dk[place], before.times_value(derror), -1);
    dmemory.add_outer(token.k, scaled(derror, -1));

    double dlog_kept = 0;
    for (Index i = 0; i < forward.key_size; ++i) dlog_kept += dot(dmemory.rows[i], before.rows[i]);
    const double ddecay = -dlog_kept * token.rate * sigmoid(token.decay);
    set(op.ddecay, row, head, ddecay);
    sums.ddecay_bias[head] += ddecay;
    sums.ddecay_log[head] += dlog_kept * token.log_kept;
    token.fade(dmemory);
  }
}

}  // namespace

void RecurrentLoops::run(const DeltaRule& op) {
  for (const Span& span : op.spans) {
    for (Index head = 0; head < op.heads(); ++head) {
      Memory memory(op);
      if (span.past > 0) memory.load(op.memory_of(span, head));
      for (Index t = 0; t < span.length; ++t) {
        const Index row = span.begin + t;
        if (op.snapshots && t > 0 && t % DeltaRule::kSnapshotTokens == 0) {
          memory.store(op.snapshot_before(row, head));
        }
        const Token token(op, row, head);
        token.fade(memory);
        token.correct(memory);
        write(op.out, row, head, memory.times_key(token.q));
      }
      if (op.memory) memory.store(op.memory_of(span, head));
    }
  }
}

void RecurrentLoops::run(const DeltaRuleBackward& op) {
  const DeltaRule& forward = op.forward;
  const Index size = forward.key_size;
  const std::vector<Vector> zeros(forward.q.rows * forward.num_k_heads(), Vector(size));
  Sums sums{zeros, zeros, Vector(forward.heads()), Vector(forward.heads())};
  for (Index head = 0; head < forward.heads(); ++head) {
    for (const Span& span : forward.spans) backward(op, span, head, sums);
    if (op.ddecay_log) set(op.ddecay_log, 0, head, sums.ddecay_log[head], true);
    if (op.ddecay_bias) set(op.ddecay_bias, 0, head, sums.ddecay_bias[head], true);
  }
  for (Index place = 0; place < std::ssize(zeros); ++place) {
    const Index row = place / forward.num_k_heads();
    const Index head = place % forward.num_k_heads();
    write(op.dq, row, head, gradient_before_unit(read(forward.q, row, head, size), sums.dq[place]));
    write(op.dk, row, head, gradient_before_unit(read(forward.k, row, head, size), sums.dk[place]));
  }
}

}  // namespace graft::reference
