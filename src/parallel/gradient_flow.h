#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ops/peers.h"
#include "parallel/reducer.h"
#include "parallel/shard_layout.h"

namespace graft {

/// Takes a layout's gradients from where the backward pass writes them to the shards. On the way
/// they are summed over a tensor group where several hold a weight, over the two stages that hold
/// a tied one, over the shards and over the replicas. A block's sums run beside the next one's
/// work.
class GradientFlow {
 public:
  GradientFlow(const ShardLayout& layout, const Mesh& mesh, Memories memories);

  Index home_bytes() const;
  Index device_bytes() const;
  /// Adds what a step of that many micro-batches receives.
  void count_traffic(Index micro_batches, Traffic& traffic) const;

  /// `gradient` is this rank's shard, which the sums are added to.
  void allocate(const Matrix& gradient);
  /// Where the backward pass adds to a bundle's gradient.
  Matrix on_device(int bundle) const;

  /// These go around a block's backward pass. The outer bundle stays open until `finish_step`.
  void open(int bundle);
  void close(int bundle, bool last_micro_batch);
  /// After it, the shard holds the step's gradient.
  void finish_step();

 private:
  struct Slot {
    Index length = 0;
    Buffer memory = no_memory();
  };
  struct Scattering {
    int bundle = 0;
    bool last_micro_batch = false;
  };

  static std::size_t slot_of(int bundle) { return bundle == 0 ? 0 : 1 + bundle % 2; }
  Matrix at_home(int bundle) const;
  const LocalTensor* tied_tensor() const;
  void sum_over_holders(int bundle);
  void finish_arriving();
  void scatter(int bundle, bool last_micro_batch);
  void finish_scattering();
  void start_replicas(int bundle);

  const ShardLayout& layout_;
  RankGroup tensor_;
  RankGroup ends_;
  Memories memories_;
  Matrix gradient_{no_memory().get()};
  std::array<Slot, 3> slots_;
  std::array<Slot, 3> device_slots_;
  /// Has room for every rank's runs that several hold.
  Slot shared_;
  Reducer shards_;
  Reducer replicas_;
  Reducer tied_;
  /// On its way from a device that the shards are not on.
  std::optional<Scattering> arriving_;
  Transfers::Ticket copy_ = 0;
  std::optional<Scattering> scattering_;
  bool outer_is_open_ = false;
  std::vector<Ticket> tickets_;
};

}  // namespace graft
