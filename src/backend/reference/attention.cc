#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

/// A matrix in double precision, seen as one vector for each row and head.
class Heads {
 public:
  static Heads zeros_like(const Matrix& m, Index head_size) { return {m, head_size}; }

  static Heads read(const Matrix& m, Index head_size) {
    Heads heads(m, head_size);
    for (Index i = 0; i < m.size(); ++i) heads.values_[i] = get(m, i / m.cols, i % m.cols);
    return heads;
  }

  void write(const Matrix& m) const {
    for (Index i = 0; i < m.size(); ++i) set(m, i / m.cols, i % m.cols, values_[i]);
  }

  /// What `written` lacks of these values.
  void write_remainder(const Matrix& written, const Matrix& m) const {
    for (Index i = 0; i < m.size(); ++i) {
      set(m, i / m.cols, i % m.cols, values_[i] - get(written, i / m.cols, i % m.cols));
    }
  }

  std::span<double> at(Index row, Index head) {
    return std::span(values_).subspan(row * cols_ + head * head_size_, head_size_);
  }

 private:
  Heads(const Matrix& m, Index head_size)
      : values_(m.size()), cols_(m.cols), head_size_(head_size) {}

  std::vector<double> values_;
  Index cols_;
  Index head_size_;
};

double dot(std::span<const double> left, std::span<const double> right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

void add_scaled(std::span<double> sum, double factor, std::span<const double> values) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

bool sees(const Attention& op, Index token, Index own_position, Index position) {
  if (op.window > 0 && own_position - position >= op.window) return false;
  if (op.chunk > 0 && own_position / op.chunk != position / op.chunk) return false;
  if (op.selection.bits == nullptr) return true;
  const Index group = position / op.selection.group;
  return (op.selection.bits[token * op.selection.words + group / 32] >> (group % 32)) % 2 == 1;
}

/// The rows of k and v that the token `offset` rows into a span sees.
std::vector<Index> visible_rows(const Attention& op, const Span& span, Index offset) {
  const Index last = span.past + offset;
  std::vector<Index> rows;
  for (Index p = 0; p <= last; ++p) {
    if (!sees(op, span.begin + offset, last, p)) continue;
    rows.push_back(span.key_row(p));
  }
  return rows;
}

/// One head of one token, and how it shares its attention among the keys that it sees.
struct Query {
  Index token = 0;
  Index head = 0;
  Index kv_head = 0;
  std::vector<Index> keys;
  std::vector<double> scores;
  std::vector<double> probs;
  double sink_prob = 0;
  double lse = 0;
};

template <class Visit>
void for_each_query(const Attention& op, Heads& q, Heads& k, const Visit& visit) {
  for (const Span& span : op.spans) {
    for (Index offset = 0; offset < span.length; ++offset) {
      Query query{.token = span.begin + offset, .keys = visible_rows(op, span, offset)};
      for (; query.head < op.heads(); ++query.head) {
        query.kv_head = query.head / (op.heads() / op.num_kv_heads());
        query.scores.clear();
        const double sink =
            op.sinks ? get(op.sinks, 0, query.head) : -std::numeric_limits<double>::infinity();
        double largest = std::max(sink, std::numeric_limits<double>::lowest());
        for (const Index key : query.keys) {
          double score = op.scale * dot(q.at(query.token, query.head), k.at(key, query.kv_head));
          if (op.soft_cap != 0) score = op.soft_cap * std::tanh(score / op.soft_cap);
          query.scores.push_back(score);
          largest = std::max(largest, score);
        }
        query.probs = query.scores;
        double sum = std::exp(sink - largest);
        for (double& prob : query.probs) {
          prob = std::exp(prob - largest);
          sum += prob;
        }
        for (double& prob : query.probs) prob /= sum;
        query.lse = largest + std::log(sum);
        query.sink_prob = std::exp(sink - query.lse);
        visit(query);
      }
    }
  }
}

}  // namespace

void Loops::run(const RopeTable& op) {
  const Index pairs = std::ssize(op.frequencies);
  for (Index token = 0; token < op.table.rows; ++token) {
    for (Index i = 0; i < pairs; ++i) {
      // transformers rounds this product to f32, and at far positions that shows.
      const double angle = static_cast<float>(op.positions[token]) * op.frequencies[i];
      set(op.table, token, i, std::cos(angle));
      set(op.table, token, pairs + i, std::sin(angle));
    }
  }
}

void Loops::run(const Rope& op) {
  const Index pairs = op.table.cols / 2;
  for (Index token = 0; token < op.x.rows; ++token) {
    for (Index first = op.first_col; first < op.x.cols; first += op.head_size) {
      for (Index i = 0; i < pairs; ++i) {
        const double cos = op.magnitude * get(op.table, token, i);
        const double sin = op.magnitude * get(op.table, token, pairs + i) * (op.inverse ? -1 : 1);
        const Index low_col = first + (op.interleaved ? 2 * i : i);
        const Index high_col = low_col + (op.interleaved ? 1 : pairs);
        const double low = get(op.x, token, low_col);
        const double high = get(op.x, token, high_col);
        set(op.x, token, low_col, low * cos - high * sin);
        set(op.x, token, high_col, high * cos + low * sin);
      }
    }
  }
}

void Loops::run(const Attention& op) {
  Heads q = Heads::read(op.q, op.head_size);
  Heads k = Heads::read(op.k, op.head_size);
  Heads v = Heads::read(op.v, op.value_size());
  Heads out = Heads::zeros_like(op.out, op.value_size());
  for_each_query(op, q, k, [&](const Query& query) {
    for (std::size_t j = 0; j < query.keys.size(); ++j) {
      add_scaled(out.at(query.token, query.head), query.probs[j],
                 v.at(query.keys[j], query.kv_head));
    }
    if (op.lse) set(op.lse, query.token, query.head, query.lse);
  });
  out.write(op.out);
  if (op.remainder) out.write_remainder(op.out, op.remainder);
}

// Starts again from q, k and v, so it inherits no rounding from the stored output and log-sums.
void Loops::run(const AttentionBackward& op) {
  const Attention& forward = op.forward;
  Heads q = Heads::read(forward.q, forward.head_size);
  Heads k = Heads::read(forward.k, forward.head_size);
  Heads v = Heads::read(forward.v, forward.value_size());
  Heads dout = Heads::read(op.dout, forward.value_size());
  Heads dq = Heads::zeros_like(op.dq, forward.head_size);
  Heads dk = Heads::zeros_like(op.dk, forward.head_size);
  Heads dv = Heads::zeros_like(op.dv, forward.value_size());
  std::vector<double> dsinks(forward.heads());
  for_each_query(forward, q, k, [&](const Query& query) {
    const auto& [token, head, kv_head, keys, scores, probs, sink_prob, lse] = query;
    std::vector<double> dprobs;
    dprobs.reserve(keys.size());
    for (const Index key : keys) dprobs.push_back(dot(dout.at(token, head), v.at(key, kv_head)));
    const double mean = dot(probs, dprobs);
    dsinks[head] -= sink_prob * mean;
    for (std::size_t j = 0; j < keys.size(); ++j) {
      const double slope = forward.scale * soft_cap_slope(scores[j], forward.soft_cap);
      const double dscore = slope * probs[j] * (dprobs[j] - mean);
      add_scaled(dq.at(token, head), dscore, k.at(keys[j], kv_head));
      add_scaled(dk.at(keys[j], kv_head), dscore, q.at(token, head));
      add_scaled(dv.at(keys[j], kv_head), probs[j], dout.at(token, head));
    }
  });
  dq.write(op.dq);
  dk.write(op.dk);
  dv.write(op.dv);
  for (Index head = 0; op.dsinks && head < forward.heads(); ++head) {
    set(op.dsinks, 0, head, dsinks[head], true);
  }
}

}  // namespace graft::reference
