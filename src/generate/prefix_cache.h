#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/hash.h"
#include "generate/kv_cache.h"

namespace graft {

/// Hands out a KV cache's pages and rows of states, and remembers what full pages hold, so that
/// sequences which begin alike share them. What nobody holds is kept until its room is needed.
class PrefixCache {
 public:
  using Page = std::int32_t;
  using StateRow = std::int32_t;

  /// A place in a sequence, at the end of a page. With the next page's tokens it names that page.
  struct Prefix {
    Digest adapter{};
    Digest scope{};
    bool long_rope = false;
    /// The serial number of the page before, or 0 at the start.
    std::uint64_t last_page = 0;

    auto operator<=>(const Prefix&) const = default;
  };

  /// `cache` must outlive it.
  explicit PrefixCache(KvCache& cache) : cache_(cache) {}

  /// The known pages with which `tokens` begin, in order.
  std::vector<Page> find(Prefix start, std::span<const TokenId> tokens) const;
  Prefix after(Page page) const;

  /// Makes a full page known. Gives the page by which its tokens are found, which is another if
  /// they were known already.
  Page publish(Page page, const Prefix& before, std::span<const TokenId> tokens);

  Index held_pages() const { return held_; }
  Index available_pages() const { return cache_.pages().capacity() - held_; }
  bool is_held(Page page) const { return entries_[page].holders > 0; }
  /// A page for one holder to fill. One must be available.
  Page take();
  void hold(Page page);
  void release(Page page);

  /// The recurrent state at the end of a known page, if that was kept. It counts as used.
  std::optional<StateRow> state_after(Page page);
  bool has_state_after(Page page) const { return entries_[page].state.has_value(); }
  /// The page takes the row over.
  void keep_state(Page page, StateRow row);
  /// A free row, or else that of the oldest kept state.
  std::optional<StateRow> take_state();
  void release_state(StateRow row) { cache_.state_rows().give_back(row); }

 private:
  // Whole tokens and no hash of them, so that no prompt can pass for another.
  using Key = std::pair<Prefix, std::array<TokenId, kPageTokens>>;
  using Known = std::map<Key, Page>;

  struct Entry {
    int holders = 0;
    std::optional<Known::iterator> key;
    std::uint64_t serial = 0;
    std::uint64_t idle_since = 0;
    std::optional<StateRow> state;
    std::uint64_t state_used = 0;
  };

  static Key key_of(const Prefix& before, std::span<const TokenId> tokens);
  StateRow drop_state(Page page);

  KvCache& cache_;
  std::vector<Entry> entries_;
  Known known_;
  /// By age: the known pages that nobody holds, and those that have a state.
  std::map<std::uint64_t, Page> idle_;
  std::map<std::uint64_t, Page> with_state_;
  std::uint64_t clock_ = 0;
  Index held_ = 0;
};

}  // namespace graft
