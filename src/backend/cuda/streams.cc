#include "backend/cuda/groups.h"

namespace graft::cuda {
namespace {

class GpuStreams final : public StreamOperations {
 public:
  explicit GpuStreams(Launcher& gpu) : gpu_(gpu) {}

  void run(const MixStreams& op) override {
    gpu_.launch(kernel::mix_streams, over_values(op.y), op);
  }

  void run(const MixStreamsBackward& op) override {
    gpu_.launch(kernel::mix_streams_backward, over_values(op.x), op);
  }

  void run(const WriteStreams& op) override {
    gpu_.launch(kernel::write_streams, over_values(op.streams), op);
  }

  void run(const WriteStreamsBackward& op) override {
    gpu_.launch(kernel::write_streams_backward, over_teams(op.x.rows, op.x.cols), op);
  }

  void run(const GateValues& op) override {
    gpu_.launch(kernel::gate_values, over_teams(op.y.size() / op.values.cols, op.values.cols), op);
  }

  void run(const GateValuesBackward& op) override {
    const Index gates = float_bytes(DType::F32, op.dy.cols / op.values.cols);
    gpu_.launch(kernel::gate_values_backward, {.blocks = {op.dy.rows, 1, 1}, .shared_bytes = gates},
                op);
  }

 private:
  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<StreamOperations> make_streams(Launcher& gpu) {
  return std::make_unique<GpuStreams>(gpu);
}

}  // namespace graft::cuda
