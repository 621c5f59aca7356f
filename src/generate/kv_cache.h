#pragma once

#include <vector>

#include "backend/backend.h"
#include "families/model_spec.h"
#include "ops/batch.h"
#include "platform/arithmetic.h"

namespace graft {

inline Index pages_for(Index tokens) { return ceil_div(tokens, kPageTokens); }

/// Hands out the numbers below a limit, the lowest first, so that memory which is never needed is
/// never touched.
class FreeList {
 public:
  explicit FreeList(Index capacity);

  Index capacity() const { return capacity_; }
  bool empty() const { return free_.empty(); }
  std::int32_t take();
  void give_back(std::int32_t number);

 private:
  Index capacity_;
  /// A heap with the lowest on top.
  std::vector<std::int32_t> free_;
};

/// What all blocks keep of many sequences: keys and values in pages of kPageTokens, and recurrent
/// states in a row for each sequence. Every block uses the same numbers of pages and rows.
class KvCache {
 public:
  /// The bytes of one page and of one sequence's states. Either may be 0.
  struct Costs {
    Index page = 0;
    Index state = 0;

    /// How many pages fit in `bytes`, beside that many states.
    Index pages_within(Index bytes, Index states) const;
  };

  KvCache(const ModelSpec& spec, Backend& backend, Index pages, Index sequences);

  static Costs costs(const ModelSpec& spec, const Backend& backend);

  std::span<const BlockKvCache> blocks() const { return blocks_; }
  FreeList& pages() { return pages_; }
  FreeList& state_rows() { return state_rows_; }

  void copy_state(Backend& backend, Index from, Index to) const;

 private:
  Buffer memory_;
  std::vector<BlockKvCache> blocks_;
  FreeList pages_;
  FreeList state_rows_;
};

}  // namespace graft
