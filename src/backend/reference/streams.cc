#include "backend/streams.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Of `width` columns, from `left_col` and `right_col` on.
double dot(const Matrix& left, Index left_col, const Matrix& right, Index right_col, Index row,
           Index width) {
  double sum = 0;
  for (Index i = 0; i < width; ++i) {
    sum += get(left, row, left_col + i) * get(right, row, right_col + i);
  }
  return sum;
}

double score(const Matrix& queries, const Matrix& keys, Index row, Index first, Index width) {
  return dot(queries, first, keys, first, row, width) / std::sqrt(width);
}

double gate_of(double score) {
  if (score == 0) return 0.5;
  const double root = std::sqrt(std::max(std::abs(score), GateValues::kSmallestScore));
  return sigmoid(std::copysign(root, score));
}

class StreamLoops final : public StreamOperations {
 public:
  void run(const MixStreams& op) override {
    for (Index row = 0; row < op.y.rows; ++row) {
      for (Index i = 0; i < op.y.cols; ++i) {
        double sum = 0;
        for (Index col = i; col < op.x.cols; col += op.y.cols) {
          sum += sigmoid(get(op.gates, row, col)) * get(op.x, row, col);
        }
        set(op.y, row, i, sum / static_cast<double>(op.streams()));
      }
    }
  }

  void run(const MixStreamsBackward& op) override {
    for (Index row = 0; row < op.x.rows; ++row) {
      for (Index col = 0; col < op.x.cols; ++col) {
        const double dy = get(op.dy, row, col % op.dy.cols) / static_cast<double>(op.streams());
        const double gate = sigmoid(get(op.gates, row, col));
        set(op.dx, row, col, dy * gate);
        set(op.dgates, row, col, dy * get(op.x, row, col) * gate * (1 - gate));
      }
    }
  }

  void run(const WriteStreams& op) override {
    const auto count = static_cast<double>(op.logits.cols);
    for (Index row = 0; row < op.x.rows; ++row) {
      for (Index col = 0; col < op.streams.cols; ++col) {
        const double weight = 2 * sigmoid(get(op.logits, row, col / op.x.cols) / count);
        set(op.streams, row, col, weight * get(op.x, row, col % op.x.cols), true);
      }
    }
  }

  void run(const WriteStreamsBackward& op) override {
    const Index width = op.x.cols;
    const auto count = static_cast<double>(op.logits.cols);
    for (Index row = 0; row < op.x.rows; ++row) {
      const auto half = [&](Index stream) { return sigmoid(get(op.logits, row, stream) / count); };
      for (Index i = 0; i < width; ++i) {
        double sum = 0;
        for (Index stream = 0; stream < op.logits.cols; ++stream) {
          sum += 2 * half(stream) * get(op.dstreams, row, stream * width + i);
        }
        set(op.dx, row, i, sum);
      }
      for (Index stream = 0; stream < op.logits.cols; ++stream) {
        const double dweight = dot(op.dstreams, stream * width, op.x, 0, row, width);
        set(op.dlogits, row, stream, dweight * 2 * half(stream) * (1 - half(stream)) / count);
      }
    }
  }

  void run(const GateValues& op) override {
    const Index width = op.values.cols;
    for (Index row = 0; row < op.y.rows; ++row) {
      for (Index first = 0; first < op.y.cols; first += width) {
        const double gate = gate_of(score(op.queries, op.keys, row, first, width));
        for (Index i = 0; i < width; ++i) set(op.y, row, first + i, gate * get(op.values, row, i));
      }
    }
  }

  void run(const GateValuesBackward& op) override {
    const Index width = op.values.cols;
    for (Index row = 0; row < op.dy.rows; ++row) {
      std::vector<double> dvalues(width);
      for (Index first = 0; first < op.dy.cols; first += width) {
        const double own = score(op.queries, op.keys, row, first, width);
        const double gate = gate_of(own);
        const double droot = dot(op.dy, first, op.values, 0, row, width) * gate * (1 - gate);
        const double ddot = std::abs(own) < GateValues::kSmallestScore
                                ? 0
                                : droot / (2 * std::sqrt(std::abs(own)) * std::sqrt(width));
        for (Index col = first; col < first + width; ++col) {
          set(op.dqueries, row, col, ddot * get(op.keys, row, col));
          set(op.dkeys, row, col, ddot * get(op.queries, row, col));
          dvalues[col - first] += gate * get(op.dy, row, col);
        }
      }
      for (Index i = 0; i < width; ++i) set(op.dvalues, row, i, dvalues[i]);
    }
  }
};

}  // namespace

std::shared_ptr<StreamOperations> make_streams(DType /*compute*/) {
  return std::make_shared<StreamLoops>();
}

}  // namespace graft::reference
