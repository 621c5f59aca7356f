#pragma once

#include "graft/plan.h"
#include "runtime/devices.h"
#include "train/planner/workload.h"

namespace graft {

/// Plans a run on ranks that need not exist, by making each kind of them without its memory.
class LayoutPlanner {
 public:
  struct Setting {
    int ranks = 1;
    int ranks_per_node = 1;
    Index device_memory = 0;
    Index row_tokens = 0;
  };

  /// The arguments must outlive it.
  LayoutPlanner(const TrainOptions& options, const TrainedTensors& tensors, Devices devices,
                const Setting& setting)
      : options_(options), tensors_(tensors), devices_(std::move(devices)), setting_(setting) {}

  /// Throws InputError for a layout that the ranks or the model cannot take.
  LayoutPlan plan(const ParallelOptions& parallel) const;
  std::optional<LayoutPlan> suggest() const;

 private:
  std::vector<ParallelOptions> candidates() const;
  double cost_of(const LayoutPlan& plan, const RankLayout& layout) const;

  const TrainOptions& options_;
  const TrainedTensors& tensors_;
  Devices devices_;
  Setting setting_;
};

}  // namespace graft
