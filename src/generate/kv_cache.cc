#include "generate/kv_cache.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "platform/error.h"
#include "tensor/arena.h"

namespace graft {
namespace {

// Takes each block's matrices from an arena, which may be one that only counts.
class Layout {
 public:
  Layout(Arena& arena, const Backend& backend, Index pages, Index sequences)
      : arena_(arena), backend_(backend), pages_(pages), sequences_(sequences) {}

  std::vector<BlockKvCache> blocks(const ModelSpec& spec) {
    std::vector<BlockKvCache> all;
    for (const BlockSpec& block : spec.blocks) {
      all.push_back(std::visit([this](const auto& own) { return this->mixer(own); }, block.mixer));
      if (!block.ngrams) continue;
      const Index channels = std::max<Index>(spec.streams.count, 1) * spec.hidden;
      all.back().ngram_inputs = state((block.ngrams->taps - 1) * block.ngrams->length * channels);
    }
    return all;
  }

 private:
  BlockKvCache mixer(const AttentionSpec& spec) {
    if (spec.reuses_keys) return shared_.at(spec.shared_slot);
    const Index width = spec.num_kv_heads * spec.head_size;
    BlockKvCache cache{.keys = paged(backend_.cache_type(), width),
                       .values = paged(backend_.cache_type(), width)};
    if (spec.indexer.heads > 0) {
      cache.index_keys = paged(backend_.compute_type(), spec.indexer.head_size);
    }
    if (spec.shared_slot >= 0) shared_.at(spec.shared_slot) = cache;
    return cache;
  }

  BlockKvCache mixer(const MlaSpec& spec) {
    return {.keys = paged(backend_.compute_type(), spec.kv_lora_rank + spec.qk_rope_head_dim)};
  }

  BlockKvCache mixer(const GatedDeltaNetSpec& spec) {
    return {.memory = state(spec.key_size * spec.values()),
            .mixer_inputs = state((spec.taps - 1) * spec.channels())};
  }

  Matrix paged(DType type, Index width) { return arena_.take(type, pages_ * kPageTokens, width); }
  Matrix state(Index width) { return arena_.take(DType::F32, sequences_, width); }

  Arena& arena_;
  const Backend& backend_;
  Index pages_;
  Index sequences_;
  std::array<BlockKvCache, kSharedKeySlots> shared_;
};

Index bytes_for(const ModelSpec& spec, const Backend& backend, Index pages, Index sequences) {
  Arena counter;
  Layout(counter, backend, pages, sequences).blocks(spec);
  return counter.peak();
}

}  // namespace

FreeList::FreeList(Index capacity) : capacity_(capacity), free_(capacity) {
  std::iota(free_.begin(), free_.end(), 0);
}

std::int32_t FreeList::take() {
  ensure(!free_.empty(), "room in the KV cache for an admitted sequence");
  std::ranges::pop_heap(free_, std::greater());
  const std::int32_t number = free_.back();
  free_.pop_back();
  return number;
}

void FreeList::give_back(std::int32_t number) {
  free_.push_back(number);
  std::ranges::push_heap(free_, std::greater());
}

KvCache::KvCache(const ModelSpec& spec, Backend& backend, Index pages, Index sequences)
    : pages_(pages), state_rows_(sequences) {
  const Index bytes = bytes_for(spec, backend, pages, sequences);
  memory_ = backend.allocate(bytes);
  Arena arena(memory_, bytes);
  blocks_ = Layout(arena, backend, pages, sequences).blocks(spec);
}

KvCache::Costs KvCache::costs(const ModelSpec& spec, const Backend& backend) {
  return {bytes_for(spec, backend, 1, 0), bytes_for(spec, backend, 0, 1)};
}

Index KvCache::Costs::pages_within(Index bytes, Index states) const {
  // A cache's rows have 32-bit numbers.
  constexpr Index kMaxPages = (Index{1} << 31) / kPageTokens;
  const Index left = bytes - states * state;
  if (left < 0) return 0;
  return page == 0 ? kMaxPages : std::min(left / page, kMaxPages);
}

void KvCache::copy_state(Backend& backend, Index from, Index to) const {
  for (const BlockKvCache& block : blocks_) {
    for (const Matrix& states : {block.memory, block.mixer_inputs, block.ngram_inputs}) {
      if (from == to || states.size() == 0) continue;
      backend.run(Copy{.from = states.row_range(from, 1), .to = states.row_range(to, 1)});
    }
  }
}

}  // namespace graft
