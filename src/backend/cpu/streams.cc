#include "backend/cpu/kernels/streams.h"

#include <cmath>

#include "backend/cpu/groups.h"

namespace graft::cpu {
namespace {

// A factor that one number gives to a residual stream, and its derivative by that number.
struct Factor {
  float value = 0;
  float slope = 0;
};

Factor sigmoid(float x) {
  const float small = std::exp(-std::abs(x));
  const float larger = 1 / (1 + small);
  return {x < 0 ? small * larger : larger, small * larger * larger};
}

class CpuStreams final : public StreamOperations {
 public:
  explicit CpuStreams(const Device& device)
      : workers_(device.workers), kernels_(stream_kernels(device.isa)) {}

  void run(const MixStreams& op) override {
    workers_.for_rows(op.x.rows, op.x.cols, [&](Index row) { kernels_.mix(op, row); });
  }

  void run(const MixStreamsBackward& op) override {
    workers_.for_rows(op.x.rows, op.x.cols, [&](Index row) { kernels_.mix_backward(op, row); });
  }

  void run(const WriteStreams& op) override {
    const Index width = op.x.cols;
    workers_.for_rows(op.x.rows, op.streams.cols, [&](Index row) {
      for (Index stream = 0; stream < op.logits.cols; ++stream) {
        rows_.blend(row_of(op.x, row), weight(op.logits, row, stream).value,
                    row_of(op.streams, row, stream * width), 1, width);
      }
    });
  }

  void run(const WriteStreamsBackward& op) override {
    const Index width = op.x.cols;
    workers_.for_rows(op.x.rows, op.dstreams.cols, [&](Index row) {
      for (Index stream = 0; stream < op.logits.cols; ++stream) {
        const Factor own = weight(op.logits, row, stream);
        const Row dstream = row_of(op.dstreams, row, stream * width);
        rows_.blend(dstream, own.value, row_of(op.dx, row), stream > 0 ? 1 : 0, width);
        float dweight = rows_.dot(dstream, row_of(op.x, row), width);
        rows_.blend(row_at(dweight), own.slope, row_of(op.dlogits, row, stream), 0, 1);
      }
    });
  }

  void run(const GateValues& op) override {
    const Index width = op.values.cols;
    workers_.for_rows(op.y.rows, op.y.cols, [&](Index row) {
      for (Index col = 0; col < op.y.cols; col += width) {
        const Factor own = gate(row_of(op.queries, row, col), row_of(op.keys, row, col), width);
        rows_.blend(row_of(op.values, row), own.value, row_of(op.y, row, col), 0, width);
      }
    });
  }

  void run(const GateValuesBackward& op) override {
    const Index width = op.values.cols;
    workers_.reserve_own(storage_bytes(DType::F32, width));
    workers_.pool.run(op.dy.rows, [&](Index row, int worker) {
      const Row dvalues{workers_.own(worker), DType::F32};
      for (Index col = 0; col < op.dy.cols; col += width) {
        const Row query = row_of(op.queries, row, col);
        const Row key = row_of(op.keys, row, col);
        const Row dy = row_of(op.dy, row, col);
        const Factor own = gate(query, key, width);
        const float ddot = own.slope * rows_.dot(dy, row_of(op.values, row), width);
        rows_.blend(key, ddot, row_of(op.dqueries, row, col), 0, width);
        rows_.blend(query, ddot, row_of(op.dkeys, row, col), 0, width);
        rows_.blend(dy, own.value, dvalues, col > 0 ? 1 : 0, width);
      }
      rows_.blend(dvalues, 1, row_of(op.dvalues, row), 0, width);
    });
  }

 private:
  static Row row_at(float& value) { return {reinterpret_cast<std::byte*>(&value), DType::F32}; }

  Factor weight(const Matrix& logits, Index row, Index stream) const {
    const auto count = static_cast<float>(logits.cols);
    float logit = 0;
    rows_.blend(row_of(logits, row, stream), 1, row_at(logit), 0, 1);
    const Factor half = sigmoid(logit / count);
    return {2 * half.value, 2 * half.slope / count};
  }

  // The slope is by the product of query and key.
  Factor gate(Row query, Row key, Index width) const {
    constexpr auto kSmallest = static_cast<float>(GateValues::kSmallestScore);
    const float scale = 1 / std::sqrt(static_cast<float>(width));
    const float score = scale * rows_.dot(query, key, width);
    if (score == 0) return {0.5F, 0};
    const float root = std::sqrt(std::max(std::abs(score), kSmallest));
    const Factor outer = sigmoid(std::copysign(root, score));
    return {outer.value, std::abs(score) < kSmallest ? 0 : outer.slope * scale / (2 * root)};
  }

  Workers& workers_;
  const RowKernels& rows_ = workers_.kernels.row;
  const StreamKernels kernels_;
};

}  // namespace

std::shared_ptr<StreamOperations> make_streams(const Device& device) {
  return std::make_shared<CpuStreams>(device);
}

}  // namespace graft::cpu
