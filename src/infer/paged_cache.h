#pragma once

#include <vector>

#include "backend/backend.h"
#include "families/model_spec.h"
#include "ops/batch.h"

namespace graft {

/// Keys and values for many sequences, in pages of kPageTokens that every block shares.
class PagedCache {
 public:
  PagedCache(const ModelSpec& spec, Backend& backend, Index pages);

  static Index page_bytes(const ModelSpec& spec, DType type);

  Index capacity() const { return capacity_; }
  std::span<const BlockCache> blocks() const { return blocks_; }

  /// The lowest free page, so that memory which is never needed is never touched.
  std::int32_t take();
  void give_back(std::int32_t page);

 private:
  Index capacity_;
  Buffer memory_;
  std::vector<BlockCache> blocks_;
  /// A heap with the lowest on top.
  std::vector<std::int32_t> free_;
};

}  // namespace graft
