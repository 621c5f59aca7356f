#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "graft/reporter.h"
#include "graft/train_options.h"

namespace graft {

struct Cluster {
  int ranks = 1;
  /// By default, all.
  std::optional<int> ranks_per_node;
  /// Of each rank. By default `memory_limit`, or else a rank's part of what this machine has free.
  std::optional<std::int64_t> device_memory;
};

/// What a layout takes on its fullest rank, in bytes, if every row is as long as it may be.
struct LayoutPlan {
  /// With its `shard_group` settled.
  ParallelOptions parallel;
  /// The ranks that take different rows.
  int data_parallel = 1;

  /// Its shards of the weights, the gradients and the optimizer's state.
  std::int64_t at_rest = 0;
  /// Beside those: gathered blocks, their gradients, and what is on its way.
  std::int64_t in_transit = 0;
  std::int64_t activations = 0;
  /// With the program and its buffers, but without what is offloaded.
  std::int64_t peak = 0;
  bool fits = false;

  std::int64_t micro_tokens = 0;
  int recomputed_blocks = 0;
  std::int64_t passes = 0;

  /// The most that a rank receives in a step, of each kind.
  struct {
    std::int64_t shards = 0;
    std::int64_t replicas = 0;
    std::int64_t tensor = 0;
    std::int64_t experts = 0;
    std::int64_t stages = 0;
  } traffic;

  /// A step's time, as a multiple of its bare arithmetic's. It only serves to rank layouts.
  double cost = 0;
};

struct TrainingPlan {
  std::int64_t parameters = 0;
  std::int64_t trained_parameters = 0;
  std::int64_t row_tokens = 0;
  std::int64_t device_memory = 0;
  /// As the options lay it out.
  LayoutPlan asked;
  /// The quickest that fits, if any does.
  std::optional<LayoutPlan> suggested;
};

/// Works from the config alone, with the code that plans a real run. `model` is as for Model::open.
TrainingPlan plan_training(const std::string& model, const TrainOptions& options,
                           const Cluster& cluster, Reporter& reporter);

}  // namespace graft
