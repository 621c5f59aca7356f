#include "parallel/weight_gather.h"

#include <algorithm>

namespace graft {

WeightGather::WeightGather(const ShardLayout& layout, Memories memories,
                           const GatherSettings& settings)
    : layout_(layout), memories_(memories), settings_(settings) {
  if (layout.in_place) return;
  const bool own_slots = settings.keeps_blocks || !settings.limits_gathers;
  slots_.resize(own_slots ? layout.bundles.size()
                          : std::min<std::size_t>(layout.bundles.size(), 3));
  device_slots_.resize(memories.offloads() ? 3 : 0);
  for (int bundle = 0; bundle < std::ssize(layout.bundles); ++bundle) {
    const auto make_room = [&](Slot& slot) {
      slot.bytes = std::max(slot.bytes, layout.bundles[bundle].gathered_bytes);
    };
    make_room(slots_[slot_of(bundle)]);
    if (memories.offloads()) make_room(device_slots_[device_slot_of(bundle)]);
  }
}

std::size_t WeightGather::slot_of(int bundle) const {
  return bundle == 0 ? 0 : 1 + (bundle - 1) % (slots_.size() - 1);
}

Index WeightGather::slot_bytes() const {
  Index bytes = 0;
  for (const Slot& slot : slots_) bytes += slot.bytes;
  return bytes;
}

Index WeightGather::device_bytes() const {
  Index bytes = 0;
  for (const Slot& slot : device_slots_) bytes += slot.bytes;
  return bytes;
}

Index WeightGather::received_bytes(Index micro_batches) const {
  if (layout_.in_place) return 0;
  const int rank = layout_.spread.shards.rank;
  const Index blocks = std::ssize(layout_.bundles) - 1;
  Index bytes = 0;
  for (Index index = 0; index <= blocks; ++index) {
    const Bundle& bundle = layout_.bundles[index];
    const Index frozen = bundle.frozen_bytes.back().end() - bundle.frozen_bytes[rank].count;
    Index trained = 0;
    for (const auto& [values, ranges, offset] : bundle.slicings) {
      trained += ranges.back().end() - ranges.front().first - ranges[rank].count;
    }
    // A pass turns round at the last two blocks, and the next finds the first two.
    const bool stays = index == 0 || std::ssize(slots_) > blocks;
    const Index gathers =
        stays ? 0 : (index > 2 ? micro_batches : 0) + (index + 2 <= blocks ? micro_batches : 0);
    bytes += gathers * (frozen + trained) + (stays || index <= 2 ? trained : 0);
  }
  return bytes;
}

void WeightGather::allocate(const std::byte* frozen, const Matrix& values) {
  frozen_ = frozen;
  values_ = values;
  for (Slot& slot : slots_) slot.memory = memories_.allocate_staging(slot.bytes);
  for (Slot& slot : device_slots_) slot.memory = memories_.device.allocate(slot.bytes);
}

std::byte* WeightGather::address(int bundle) const {
  return (memories_.offloads() ? device_slots_[device_slot_of(bundle)] : slots_[slot_of(bundle)])
      .memory.get();
}

void WeightGather::acquire(int bundle, int direction) {
  if (layout_.in_place) return;
  start(bundle);
  // The outer bundle does not say where the pass goes next.
  const int ahead = settings_.limits_gathers ? 1 : static_cast<int>(layout_.bundles.size());
  for (int distance = 1; distance <= ahead && bundle > 0; ++distance) {
    const int next = bundle + distance * direction;
    if (next > 0 && next < std::ssize(layout_.bundles)) start(next);
  }
  finish(slots_[slot_of(bundle)]);
  if (!memories_.offloads()) return;
  upload(bundle);
  memories_.device.transfers()->hold_operations_for(device_slots_[device_slot_of(bundle)].copy);
  // The next block's copy runs beside this block's work.
  if (const int next = bundle + direction;
      bundle > 0 && next > 0 && next < std::ssize(layout_.bundles)) {
    finish(slots_[slot_of(next)]);
    upload(next);
  }
}

void WeightGather::start(int bundle) {
  const Bundle& tensors = layout_.bundles[bundle];
  const RankGroup& group = layout_.spread.shards;
  Slot& slot = slots_[slot_of(bundle)];
  if (slot.copy != 0 && (slot.bundle != bundle || !slot.has_values)) {
    memories_.device.transfers()->wait(std::exchange(slot.copy, 0));
  }
  if (slot.bundle != bundle) {
    finish(slot);
    slot.bundle = bundle;
    slot.has_values = false;
    const std::byte* own = frozen_ + tensors.frozen_shard_offset;
    if (group.alone()) {
      std::copy_n(own, tensors.frozen_bytes[0].count, slot.memory.get());
    } else if (!tensors.frozen.empty()) {
      slot.tickets.push_back(group.comm->all_gather(own, slot.memory.get(), tensors.frozen_bytes));
    }
  }
  if (!std::exchange(slot.has_values, true)) start_values(tensors, slot);
}

void WeightGather::start_values(const Bundle& bundle, Slot& slot) {
  const RankGroup& group = layout_.spread.shards;
  std::byte* whole = slot.memory.get();
  for (const auto& [tensor, values, shard_offset, owned] : bundle.pieces) {
    std::byte* to = whole + tensor->byte_offset + float_bytes(tensor->type, values.first);
    copy_values(memories_.home, slice(values_, {shard_offset, values.count}),
                flat(to, tensor->type, values.count));
  }
  if (group.alone()) return;
  for (const Slicing& slicing : bundle.slicings) {
    slot.tickets.push_back(
        group.comm->all_gather(whole + slicing.bytes[group.rank].first, whole, slicing.bytes));
  }
}

void WeightGather::finish(Slot& slot) const {
  for (const Ticket ticket : slot.tickets) layout_.spread.shards.comm->wait(ticket);
  slot.tickets.clear();
}

void WeightGather::upload(int bundle) {
  Slot& slot = device_slots_[device_slot_of(bundle)];
  if (slot.bundle == bundle && slot.has_values) return;
  Slot& source = slots_[slot_of(bundle)];
  const auto bytes = static_cast<std::size_t>(layout_.bundles[bundle].gathered_bytes);
  source.copy = slot.copy =
      memories_.device.transfers()->start_upload({source.memory.get(), bytes}, slot.memory.get());
  slot.bundle = bundle;
  slot.has_values = true;
}

void WeightGather::forget_values() {
  for (Slot& slot : slots_) {
    finish(slot);
    slot.has_values = false;
  }
  for (Slot& slot : device_slots_) slot.has_values = false;
}

}  // namespace graft
