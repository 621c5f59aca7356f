#pragma once

#include "graft/parallel.h"
#include "train/verbs.h"

namespace graft {

/// Watches a step from outside, and makes a ShardStepResult for each rank of the tensor group.
class ShardResults final : public PassObserver {
 public:
  explicit ShardResults(ModelRuntime& runtime) : runtime_(runtime) {}

  void begin_step();
  void count(const MicroBatchDone& done);
  /// It waits for all ranks.
  void end_step(const GradientNorms& norms);
  std::span<const ShardStepResult> latest() const { return latest_; }

  // These are called only where `partial_output` is wanted.
  void on_partial_sum(Pass& pass, const Matrix& partial, const Matrix& residual) override;
  void on_hidden_states(Pass& pass, const Matrix& hidden) override;

 private:
  struct Tally {
    double loss_sum = 0;
    std::size_t samples = 0;
  };

  ModelRuntime& runtime_;
  Tally tally_;
  Buffer memory_;
  Index capacity_ = 0;
  /// The latest partial sum, with the residual on the group's first rank.
  Matrix partial_;
  std::vector<float> output_;
  std::vector<ShardStepResult> latest_;
};

}  // namespace graft
