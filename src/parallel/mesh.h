#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/gpu_links.h"

namespace graft {

/// How many ranks each kind of parallelism takes. Tensor groups are neighbours, then come the
/// ranks that take different rows, and the pipeline's stages lie furthest apart.
struct RankLayout {
  int ranks = 1;
  int tensor = 1;
  int stages = 1;
  /// These two count among the `data()` ranks.
  int experts = 1;
  int shards = 1;

  int data() const { return ranks / tensor / stages; }
  /// The ranks that an expert's weights are cut over.
  int expert_shards() const { return std::max(shards / experts, 1); }

  /// "4 data (in shards of 2) x 2 tensor".
  std::string description() const;
};

/// The ranks that take different rows and need the same weights.
struct Spread {
  /// They each hold a different shard.
  RankGroup shards;
  /// They hold the same shard.
  RankGroup replicas;
};

/// One rank's place in a layout.
struct Mesh {
  /// Waits for all ranks, unless `world` has no communicator.
  Mesh(const RankLayout& ranks, const RankGroup& world);

  /// Gives the groups communicators for a GPU's memory, and waits for all ranks. The groups that
  /// move shards use nothing else from then on, unless those stay on the host.
  void connect_gpus(Backend& backend, bool shards_stay_on_host);
  /// What those have received.
  Index gpu_bytes() const { return *gpu_bytes_; }

  RankLayout layout;
  /// It is the first rank, which writes the result.
  bool leads = true;
  RankGroup all;
  RankGroup tensor;
  RankGroup data;
  RankGroup experts;
  RankGroup stages;
  /// The first stage and the last, which both hold a tied embedding.
  RankGroup ends;
  Spread weights;
  Spread expert_weights;

 private:
  std::vector<std::shared_ptr<Communicator>> communicators_;
  std::shared_ptr<Index> gpu_bytes_ = std::make_shared<Index>();
};

}  // namespace graft
