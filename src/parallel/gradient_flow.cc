#include "parallel/gradient_flow.h"

#include <algorithm>

#include "platform/arithmetic.h"

namespace graft {
namespace {

// The outer bundle's sums overlap nothing, so they go in rounds of about this many values.
constexpr Index kRoundValues = 1 << 22;

// Enough for any block's sums in one round. `need` is what one other rank sends of a bundle.
template <class Need>
Index capacity_for(const ShardLayout& layout, const RankGroup& group, const Need& need) {
  Index capacity = std::min(need(layout.bundles[0]), ceil_div(kRoundValues, group.size));
  for (const Bundle& block : std::span(layout.bundles).subspan(1)) {
    capacity = std::max(capacity, need(block));
  }
  return capacity;
}

Index longest_shard(const Bundle& bundle) {
  Index count = 0;
  for (const Slicing& slicing : bundle.slicings) count += slicing.values[0].count;
  return count;
}

// Calls `body(a run in the bundle, its place in the sums)`, and gives the length of the sums. A key
// head has a place for each set of ranks that hold another.
template <class Body>
Index for_shared_runs(const Bundle& bundle, const RankGroup& group, const Body& body) {
  Index length = 0;
  for (const LocalTensor& tensor : bundle.trained) {
    for (const AxisRun& run : tensor.holders) {
      if (run.copies == 1 || !tensor.has_partial_gradient) continue;
      body(Range{tensor.offset + run.first, run.count},
           Range{length + group.rank / run.copies * run.count, run.count});
      length += group.size / run.copies * run.count;
    }
  }
  return length;
}

Index shared_length(const Bundle& bundle, const RankGroup& group) {
  return for_shared_runs(bundle, group, [](Range /*run*/, Range /*place*/) {});
}

}  // namespace

GradientFlow::GradientFlow(const ShardLayout& layout, const Mesh& mesh, Memories memories)
    : layout_(layout),
      tensor_(mesh.tensor),
      ends_(mesh.ends),
      memories_(memories),
      shards_(memories.home, layout.spread.shards,
              capacity_for(layout, layout.spread.shards, longest_shard)),
      replicas_(memories.home, layout.spread.replicas,
                capacity_for(layout, layout.spread.replicas,
                             [&](const Bundle& bundle) {
                               return ceil_div(bundle.shard.count, layout.spread.replicas.size);
                             })),
      tied_(memories.home, ends_,
            tied_tensor() != nullptr ? std::min(kRoundValues, tied_tensor()->cut.size()) : 0) {
  for (int index = 0; index < std::ssize(layout.bundles); ++index) {
    const Bundle& bundle = layout.bundles[index];
    const auto make_room = [](Slot& slot, Index length) {
      slot.length = std::max(slot.length, length);
    };
    make_room(shared_, shared_length(bundle, tensor_));
    if (!layout.in_place) make_room(slots_[slot_of(index)], bundle.length);
    if (memories.offloads()) make_room(device_slots_[slot_of(index)], bundle.length);
  }
}

const LocalTensor* GradientFlow::tied_tensor() const {
  const std::vector<LocalTensor>& outer = layout_.bundles[0].trained;
  const auto tied =
      std::ranges::find_if(outer, [](const LocalTensor& tensor) { return tensor.whole->tied; });
  return tied == outer.end() || ends_.alone() ? nullptr : &*tied;
}

Index GradientFlow::home_bytes() const {
  return float_bytes(DType::F32, slots_[0].length + slots_[1].length + slots_[2].length) +
         shards_.bytes() + replicas_.bytes() + tied_.bytes();
}

Index GradientFlow::device_bytes() const {
  return float_bytes(DType::F32, device_slots_[0].length + device_slots_[1].length +
                                     device_slots_[2].length + shared_.length);
}

void GradientFlow::count_traffic(Index micro_batches, Traffic& traffic) const {
  const auto& [shards, replicas] = layout_.spread;
  const auto bytes = [](Index values) { return float_bytes(DType::F32, values); };
  for (const Bundle& bundle : layout_.bundles) {
    const Index times = layout_.in_place || &bundle == layout_.bundles.data() ? 1 : micro_batches;
    traffic.tensor += times * all_reduce_bytes(bytes(shared_length(bundle, tensor_)), tensor_.size);
    for (const Slicing& slicing : bundle.slicings) {
      traffic.shards += times * bytes(slicing.values[shards.rank].count) * (shards.size - 1);
    }
    traffic.replicas += all_reduce_bytes(bytes(bundle.shard.count), replicas.size);
  }
  if (const LocalTensor* tied = tied_tensor()) traffic.stages += bytes(tied->cut.size());
}

void GradientFlow::allocate(const Matrix& gradient) {
  gradient_ = gradient;
  const auto allocate = [](Backend& backend, Slot& slot) {
    if (slot.length > 0) slot.memory = backend.allocate(float_bytes(DType::F32, slot.length));
  };
  for (Slot& slot : slots_) {
    if (slot.length > 0)
      slot.memory = memories_.allocate_staging(float_bytes(DType::F32, slot.length));
  }
  for (Slot& slot : device_slots_) allocate(memories_.device, slot);
  allocate(memories_.device, shared_);
  for (Reducer* reducer : {&shards_, &replicas_, &tied_}) reducer->allocate();
}

Matrix GradientFlow::at_home(int bundle) const {
  const Bundle& tensors = layout_.bundles[bundle];
  if (layout_.in_place) return slice(gradient_, tensors.shard);
  return flat(slots_[slot_of(bundle)].memory.get(), DType::F32, tensors.length);
}

Matrix GradientFlow::on_device(int bundle) const {
  if (!memories_.offloads()) return at_home(bundle);
  return flat(device_slots_[slot_of(bundle)].memory.get(), DType::F32,
              layout_.bundles[bundle].length);
}

void GradientFlow::open(int bundle) {
  if (layout_.in_place || (bundle == 0 && std::exchange(outer_is_open_, true))) return;
  if (arriving_ && slot_of(arriving_->bundle) == slot_of(bundle)) finish_arriving();
  if (scattering_ && slot_of(scattering_->bundle) == slot_of(bundle)) finish_scattering();
  clear_values(memories_.device, on_device(bundle));
}

void GradientFlow::close(int bundle, bool last_micro_batch) {
  const Bundle& tensors = layout_.bundles[bundle];
  if (tensors.trained.empty() || (layout_.in_place && !last_micro_batch)) return;
  sum_over_holders(bundle);
  if (!memories_.offloads()) return scatter(bundle, last_micro_batch);
  // The copy runs beside the next block's work.
  finish_arriving();
  arriving_ = {bundle, last_micro_batch};
  copy_ = memories_.device.transfers()->start_download(
      on_device(bundle).data, std::as_writable_bytes(span_of(at_home(bundle))));
}

void GradientFlow::finish_arriving() {
  if (!arriving_) return;
  const auto [bundle, last_micro_batch] = *arriving_;
  arriving_.reset();
  memories_.device.transfers()->wait(copy_);
  scatter(bundle, last_micro_batch);
}

void GradientFlow::scatter(int bundle, bool last_micro_batch) {
  const Bundle& tensors = layout_.bundles[bundle];
  finish_scattering();
  const Matrix sums = at_home(bundle);
  if (const LocalTensor* tied = bundle == 0 ? tied_tensor() : nullptr) {
    const Matrix both = slice(sums, {tied->offset, tied->cut.size()});
    tied_.start(both);
    tied_.finish();
    ends_.comm->wait(tied_.spread(both));
  }
  if (layout_.in_place) return start_replicas(bundle);
  for (const Slicing& slicing : tensors.slicings) {
    const Range own{slicing.shard_offset, slicing.values[layout_.spread.shards.rank].count};
    shards_.start(sums, slicing.values, slice(gradient_, own));
  }
  scattering_ = {bundle, last_micro_batch};
}

void GradientFlow::sum_over_holders(int bundle) {
  const Bundle& tensors = layout_.bundles[bundle];
  const Matrix sums = flat(shared_.memory.get(), DType::F32, shared_length(tensors, tensor_));
  if (sums.cols == 0) return;
  Backend& device = memories_.device;
  const Matrix own = on_device(bundle);
  clear_values(device, sums);
  for_shared_runs(tensors, tensor_, [&](Range run, Range place) {
    copy_values(device, slice(own, run), slice(sums, place));
  });
  tensor_.device->wait(tensor_.device->all_reduce(span_of(sums)));
  for_shared_runs(tensors, tensor_, [&](Range run, Range place) {
    copy_values(device, slice(sums, place), slice(own, run));
  });
}

void GradientFlow::finish_scattering() {
  if (!scattering_) return;
  shards_.finish();
  if (scattering_->last_micro_batch) start_replicas(scattering_->bundle);
  scattering_.reset();
}

void GradientFlow::start_replicas(int bundle) {
  replicas_.start(slice(gradient_, layout_.bundles[bundle].shard));
}

void GradientFlow::finish_step() {
  close(0, true);
  outer_is_open_ = false;
  finish_arriving();
  finish_scattering();
  const RankGroup& replicas = layout_.spread.replicas;
  if (replicas.alone()) return;
  replicas_.finish();
  tickets_.clear();
  for (const Bundle& bundle : layout_.bundles) {
    if (bundle.shard.count > 0)
      tickets_.push_back(replicas_.spread(slice(gradient_, bundle.shard)));
  }
  for (const Ticket ticket : tickets_) replicas.comm->wait(ticket);
}

}  // namespace graft
