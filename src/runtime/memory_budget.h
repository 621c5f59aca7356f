#pragma once

#include <algorithm>
#include <memory>

#include "tensor/matrix.h"

namespace graft {

/// What a rank has beside its base weights, for adapters, the KV cache and activations.
class MemoryBudget {
 public:
  MemoryBudget() = default;
  MemoryBudget(Index total, Index max_kv_cache) : spare_(total), max_kv_cache_(max_kv_cache) {}

  /// Counts `bytes` as taken for as long as the result lives, which is not longer than the budget.
  std::shared_ptr<void> claim(Index bytes) {
    spare_ -= bytes;
    return {this, [bytes](MemoryBudget* budget) { budget->spare_ += bytes; }};
  }

  /// For activations, and for more claims.
  Index spare() const { return spare_; }

  /// The most that a KV cache may have, if it has `claimed` that much already.
  Index kv_cache_limit(Index claimed, Index activations) const {
    return std::clamp<Index>(spare_ + claimed - activations, 0, max_kv_cache_);
  }

 private:
  Index spare_ = 0;
  Index max_kv_cache_ = 0;
};

}  // namespace graft
