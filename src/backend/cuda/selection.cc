#include "backend/cuda/groups.h"

namespace graft::cuda {
namespace {

class GpuSelection final : public SelectionOperations {
 public:
  explicit GpuSelection(Launcher& gpu) : gpu_(gpu) {}

  void run(const PoolKeys& op) override {
    gpu_.begin();
    PoolKeys job = op;
    job.grouped.spans = gpu_.staged(op.grouped.spans);
    job.frequencies = gpu_.staged(op.frequencies);
    gpu_.launch(kernel::pool_keys, over_warps(op.grouped.tokens(), op.grouped.keys.cols), job);
  }

  void run(const SelectGroups& op) override {
    constexpr Index kMaxScores = Index{1} << 24;
    gpu_.begin();
    const Index tokens = op.grouped.tokens();
    const Index groups = std::max<Index>(op.words.cols, 1) * SelectGroups::kWordBits;
    const Index at_once = std::min(tokens, ceil_div(kMaxScores, groups));
    const Matrix scores = gpu_.take(DType::F32, at_once, groups);
    GroupChoice job{op};
    job.op.grouped.spans = gpu_.staged(op.grouped.spans);
    for (; job.first_row < tokens; job.first_row += at_once) {
      job.scores = scores.row_range(0, std::min(at_once, tokens - job.first_row));
      gpu_.launch(kernel::score_groups, over_values(job.scores), job);
      gpu_.launch(kernel::choose_groups, over_warps(job.scores.rows), job);
    }
  }

 private:
  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<SelectionOperations> make_selection(Launcher& gpu) {
  return std::make_unique<GpuSelection>(gpu);
}

}  // namespace graft::cuda
