#include "parallel/rank_weights.h"

#include <algorithm>

namespace graft {

RankWeights::SpreadWeights::SpreadWeights(const RankWeights& owner, bool of_experts,
                                          const LayoutSettings& settings,
                                          const GatherSettings& gathering, Index shard_start)
    : layout(owner.tensors_, owner.model_shard_, owner.mesh_, of_experts, settings, shard_start),
      gather(layout, owner.memories_, gathering),
      flow(layout, owner.mesh_, owner.memories_) {}

RankWeights::RankWeights(const TrainedTensors& tensors, const Mesh& mesh, Memories memories,
                         const LayoutSettings& layout, const GatherSettings& gather)
    : tensors_(tensors),
      mesh_(mesh),
      memories_(memories),
      model_shard_(shard_model(tensors.model().architecture(), mesh)),
      weights_(tensors.model().modules()),
      holds_frozen_(layout.holds_frozen),
      frozen_(tensors, model_shard_, mesh.tensor, memories, weights_) {
  spreads_.emplace_back(*this, false, layout, gather, 0);
  if (!mesh.experts.alone()) spreads_.emplace_back(*this, true, layout, gather, length());
  describe_modules();
  if (holds_frozen_) frozen_.bind_vectors();
  for (SpreadWeights& spread : spreads_) {
    for (int bundle = 0; bundle < std::ssize(spread.layout.bundles); ++bundle) {
      bind_bundle(spread, bundle);
      std::ranges::copy(spread.layout.bundles[bundle].pieces, std::back_inserter(pieces_));
    }
  }
}

void RankWeights::describe_modules() {
  inputs_.resize(model_shard_.cuts.size());
  for (ModuleId id = 0; id < inputs_.size(); ++id) {
    inputs_[id].assign(model_shard_.cuts[id].inputs.begin(), model_shard_.cuts[id].inputs.end());
    weights_[id].inputs = inputs_[id];
    weights_[id].trains_elsewhere = tensors_.trains(id);
  }
  if (const AdapterData* adapter = tensors_.adapter()) {
    loras_.resize(inputs_.size());
    for (const LoraPair& pair : adapter->pairs) loras_[pair.module].scale = adapter->scale(pair);
  }
}

void RankWeights::load_frozen_adapter() {
  const auto in_place = [this](const StoredTensor& factor) {
    return Parameter{frozen_factors_.emplace_back(memories_.device, factor).matrix};
  };
  for (const LoraPair& pair : tensors_.adapter()->pairs) {
    loras_[pair.module].a = in_place(pair.a);
    loras_[pair.module].b = in_place(pair.b);
  }
}

DecoderShard RankWeights::decoder_shard() {
  DecoderShard result{.blocks = model_shard_.blocks,
                      .peers = {mesh_.tensor, model_shard_.vocabulary, mesh_.experts, mesh_.stages},
                      .hooks = this};
  for (ModuleId id = 0; id < model_shard_.cuts.size(); ++id) {
    const int stage = model_shard_.stage_of(tensors_.model().modules()[id]);
    result.earlier_stages_train |= stage < 0 && tensors_.trains(id);
    result.stage_trains |= stage == 0 && tensors_.trains(id);
  }
  return result;
}

void RankWeights::bind_bundle(SpreadWeights& spread, int bundle) {
  Bundle& tensors = spread.layout.bundles[bundle];
  std::byte* gathered = spread.layout.in_place ? nullptr : spread.gather.address(bundle);
  frozen_.bind_matrices(tensors, gathered);
  for (const LocalTensor& tensor : tensors.trained) {
    const auto matrix_at = [&](std::byte* data, DType type) {
      return Matrix::dense(data, type, tensor.cut.row_count(), tensor.cut.col_count());
    };
    std::byte* values = gathered != nullptr ? gathered + tensor.byte_offset
                                            : values_.at(0, tensors.shard.first + tensor.offset);
    bind_trained(tensor,
                 {matrix_at(values, tensor.type),
                  matrix_at(spread.flow.on_device(bundle).at(0, tensor.offset), DType::F32)});
  }
}

void RankWeights::bind_trained(const LocalTensor& tensor, const Parameter& stored) {
  const std::span<const ModuleSpec> modules = tensors_.model().modules();
  const ModuleId id = tensor.whole->module;
  switch (tensor.whole->part) {
    case TensorPart::Weight: {
      ModuleSpec own = modules[id];
      own.experts = model_shard_.cuts[id].experts.count;
      weights_.set_weight(id, own, stored);
      if (tensor.whole->tied) weights_.set_weight(modules.size() - 1, modules.back(), stored);
      break;
    }
    case TensorPart::Bias:
      weights_[id].bias = stored;
      break;
    case TensorPart::LoraA:
      loras_[id].a = stored;
      break;
    case TensorPart::LoraB:
      loras_[id].b = tensor.whole->fixed ? Parameter{stored.value} : stored;
      break;
  }
}

WeightMemory RankWeights::memory() const {
  WeightMemory memory{.at_rest = 2 * float_bytes(DType::F32, length()) + frozen_.vector_bytes(),
                      .offload_device = frozen_.vector_bytes()};
  for (const SpreadWeights& spread : spreads_) {
    if (spread.layout.in_place) {
      for (const Bundle& bundle : spread.layout.bundles) {
        memory.at_rest += FrozenWeights::whole_bytes(bundle);
      }
    } else {
      memory.at_rest += spread.layout.frozen_shard_bytes;
    }
    const Index on_device = spread.gather.device_bytes() + spread.flow.device_bytes();
    memory.in_transit += spread.gather.slot_bytes() + spread.flow.home_bytes() + on_device;
    memory.offload_device += on_device;
  }
  return memory;
}

void RankWeights::count_traffic(Index micro_batches, Traffic& traffic) const {
  for (const SpreadWeights& spread : spreads_) {
    traffic.shards += spread.gather.received_bytes(micro_batches);
    spread.flow.count_traffic(micro_batches, traffic);
  }
}

void RankWeights::load_frozen(int threads, Reporter& reporter) {
  const bool trains = !tensors_.all().empty();

  if (!trains && tensors_.adapter() != nullptr) load_frozen_adapter();
  for (Matrix* vector : {&values_, &gradient_}) {
    buffers_.push_back(memories_.home.allocate(float_bytes(DType::F32, length())));
    *vector = flat(buffers_.back().get(), DType::F32, length());
  }
  frozen_.start_loading(threads);
  if (holds_frozen_) frozen_.bind_vectors();
  for (SpreadWeights& spread : spreads_) {
    ShardLayout& layout = spread.layout;
    if (!layout.in_place) spread.frozen_shard = memories_.home.allocate(layout.frozen_shard_bytes);
    spread.gather.allocate(spread.frozen_shard.get(), values_);
    spread.flow.allocate(gradient_);
    for (int index = 0; index < std::ssize(layout.bundles); ++index) {
      const Bundle& bundle = layout.bundles[index];
      if (!layout.in_place) {
        const Range own = bundle.frozen_bytes[layout.spread.shards.rank];
        fill_from_host(memories_.home, spread.frozen_shard.get() + bundle.frozen_shard_offset,
                       own.count, [&](std::byte* to) { frozen_.read_shard(bundle, own, to); });
      }
      bind_bundle(spread, index);
      if (!trains || !holds_frozen_) continue;
      tensors_.model().release_files();
      reporter.progress("Loading", index + 1, static_cast<double>(layout.bundles.size()), "");
    }
  }
  frozen_.end_loading();
}

void RankWeights::read_pieces(const TensorSource& source, const Matrix& vector) const {
  constexpr Index kChunkValues = 1 << 20;
  std::vector<float> chunk;
  Index unreleased = 0;
  for (const auto& [tensor, values, shard_offset, owned] : pieces_) {
    const LazyTensor whole = source(*tensor->whole);
    for (Index done = 0; done < values.count; done += kChunkValues) {
      chunk.resize(std::min(kChunkValues, values.count - done));
      tensor->cut.read(whole, values.first + done, chunk);
      memories_.home.upload(chunk, slice(vector, {shard_offset + done, std::ssize(chunk)}));
      unreleased += std::ssize(chunk);
      if (unreleased < kChunkValues) continue;
      tensors_.model().release_files();
      unreleased = 0;
    }
  }
  tensors_.model().release_files();
}

void RankWeights::finish_step() {
  for (SpreadWeights& spread : spreads_) {
    spread.flow.finish_step();
    spread.gather.forget_values();
  }
}

void RankWeights::forget_gathered() {
  for (SpreadWeights& spread : spreads_) spread.gather.forget_values();
}

void RankWeights::acquire(int block, Direction direction) {
  const int bundle = bundle_of(model_shard_, block);
  for (SpreadWeights& spread : spreads_) {
    spread.gather.acquire(bundle, direction == Direction::Forward ? 1 : -1);
    if (direction == Direction::Backward) spread.flow.open(bundle);
  }
}

void RankWeights::gradients_ready(int block) {
  for (SpreadWeights& spread : spreads_)
    spread.flow.close(bundle_of(model_shard_, block), last_micro_batch_);
}

}  // namespace graft
