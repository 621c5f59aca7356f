#pragma once

#include <vector>

#include "parallel/flat_values.h"
#include "parallel/shard_layout.h"

namespace graft {

struct GatherSettings {
  /// Every block has memory of its own. Otherwise the even blocks share some, and the odd ones.
  bool keeps_blocks = false;
  /// Only the next block is fetched ahead, and not all that follow.
  bool limits_gathers = true;
};

/// Brings a layout's bundles together from their shards. A bundle always comes to the same address,
/// so weights are bound once and the backward pass finds them where the forward pass did. What is
/// still there is not fetched again, so the outer bundle comes once a step.
class WeightGather {
 public:
  WeightGather(const ShardLayout& layout, Memories memories, const GatherSettings& settings);

  /// Of the slots that transfers fill, and of those on a device that the shards are not on.
  Index slot_bytes() const;
  Index device_bytes() const;
  /// What a step of that many micro-batches receives.
  Index received_bytes(Index micro_batches) const;

  /// `frozen` and `values` are this rank's shards.
  void allocate(const std::byte* frozen, const Matrix& values);
  std::byte* address(int bundle) const;

  /// Waits for the bundle, and starts on those that lie in `direction`, which is 1 or -1.
  void acquire(int bundle, int direction);

  /// Waits for all transfers. Call it before the trained values change.
  void forget_values();

 private:
  struct Slot {
    Index bytes = 0;
    Buffer memory = no_memory();
    int bundle = -1;
    bool has_values = false;
    std::vector<Ticket> tickets;
    /// To the device, from this slot or into it.
    Transfers::Ticket copy = 0;
  };

  std::size_t slot_of(int bundle) const;
  static std::size_t device_slot_of(int bundle) { return bundle == 0 ? 0 : 1 + bundle % 2; }
  void start(int bundle);
  void start_values(const Bundle& bundle, Slot& slot);
  void finish(Slot& slot) const;
  void upload(int bundle);

  const ShardLayout& layout_;
  Memories memories_;
  GatherSettings settings_;
  const std::byte* frozen_ = nullptr;
  Matrix values_;
  /// In both, the first is the outer bundle's.
  std::vector<Slot> slots_;
  std::vector<Slot> device_slots_;
};

}  // namespace graft
