#include "infer/paged_cache.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"

namespace graft {
namespace {

Index cached_width(const AttentionSpec& mixer) {
  return mixer.reuses_keys ? 0 : mixer.key_heads * mixer.head_size;
}

}  // namespace

PagedCache::PagedCache(const ModelSpec& spec, Backend& backend, Index pages)
    : capacity_(pages),
      memory_(backend.allocate(pages * page_bytes(spec, backend.compute_type()))),
      free_(pages) {
  std::iota(free_.begin(), free_.end(), 0);
  std::byte* next = memory_.get();
  std::array<BlockCache, kSharedKeySlots> shared;
  for (const BlockSpec& block : spec.blocks) {
    const auto& mixer = std::get<AttentionSpec>(block.mixer);
    if (mixer.reuses_keys) {
      blocks_.push_back(shared.at(mixer.shared_slot));
      continue;
    }
    const Index rows = pages * kPageTokens;
    const Matrix both = Matrix::dense(next, backend.compute_type(), 2 * rows, cached_width(mixer));
    blocks_.push_back({both.row_range(0, rows), both.row_range(rows, rows)});
    if (mixer.shared_slot >= 0) shared.at(mixer.shared_slot) = blocks_.back();
    next = both.at(both.rows);
  }
}

Index PagedCache::page_bytes(const ModelSpec& spec, DType type) {
  Index values = 0;
  for (const BlockSpec& block : spec.blocks) {
    values += 2 * kPageTokens * cached_width(std::get<AttentionSpec>(block.mixer));
  }
  return storage_bytes(type, values);
}

std::int32_t PagedCache::take() {
  ensure(!free_.empty(), "a free page for an admitted sequence");
  std::ranges::pop_heap(free_, std::greater());
  const std::int32_t page = free_.back();
  free_.pop_back();
  return page;
}

void PagedCache::give_back(std::int32_t page) {
  free_.push_back(page);
  std::ranges::push_heap(free_, std::greater());
}

}  // namespace graft
