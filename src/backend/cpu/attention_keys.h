#pragma once

// Which keys a block of queries meets: the causal rule, a window, chunks and a selection all end
// as one mask for each query and page.

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu {

static_assert(kPageTokens == 64, "a page's keys to be the bits of one word");

/// The lowest position that a token can see, before any selection.
inline Index first_key(const Attention& op, Index position) {
  const Index in_window = op.window > 0 ? std::max<Index>(position + 1 - op.window, 0) : 0;
  return op.chunk > 0 ? std::max(in_window, position - position % op.chunk) : in_window;
}

/// Consecutive positions within one page.
struct KeyTile {
  Index first = 0;
  Index count = 0;
  /// As in ScoreTile.
  const std::uint32_t* seen = nullptr;

  /// A bit for each key.
  std::uint64_t seen_by(Index query) const {
    if (seen == nullptr) return ~std::uint64_t{0} >> (kPageTokens - count);
    return seen[query] | std::uint64_t{seen[kQueryBlock + query]} << 32;
  }
};

/// The `count` queries of a span from `first` on, where each token has `group` of them.
class VisibleKeys {
 public:
  struct Pages {
    Index begin = 0;
    Index end = 0;
  };

  VisibleKeys(const Attention& op, const Span& span, Index group, Index first, Index count)
      : op_(op),
        span_(span),
        group_(group),
        first_(first),
        count_(count),
        oldest_(span.past + first / group),
        newest_(span.past + (first + count - 1) / group),
        seen_by_any_(first_key(op, oldest_)),
        seen_by_all_(first_key(op, newest_)),
        pages_{seen_by_any_ / kPageTokens, newest_ / kPageTokens + 1} {}

  /// Keeps one of `parts` runs of its pages.
  Pages narrow_to(Index part, Index parts) {
    const Index count = pages_.end - pages_.begin;
    pages_ = {pages_.begin + count * part / parts, pages_.begin + count * (part + 1) / parts};
    return pages_;
  }

  /// Empty if no query reads that page. It lasts until the next call.
  KeyTile tile(Index page) {
    if (page < pages_.begin || page >= pages_.end) return {};
    const Index start = page * kPageTokens;
    const Index key = std::max(start, seen_by_any_);
    const Index end = std::min(start + kPageTokens, newest_ + 1);
    const bool open = op_.selection.bits == nullptr && key >= seen_by_all_ && end <= oldest_ + 1;
    return open ? KeyTile{key, end - key} : masked_tile(start);
  }

 private:
  /// The bits from `begin` up to `end`, as far as they lie in a word.
  static std::uint64_t bit_range(Index begin, Index end) {
    begin = std::max<Index>(begin, 0);
    end = std::min(end, kPageTokens);
    return begin < end ? ~std::uint64_t{0} >> (kPageTokens - (end - begin)) << begin : 0;
  }

  std::uint64_t mask_of(Index token, Index start) const {
    const Index position = span_.past + token;
    const std::uint64_t mask = bit_range(first_key(op_, position) - start, position + 1 - start);
    const auto& [bits, words, size] = op_.selection;
    if (bits == nullptr || mask == 0) return mask;
    const std::uint32_t* row = bits + (span_.begin + token) * words;
    const Index end = std::min(start + kPageTokens, position + 1);
    std::uint64_t selected = 0;
    for (Index group = start / size; group * size < end; ++group) {
      if ((row[group / 32] >> (group % 32) & 1) == 0) continue;
      selected |= bit_range(group * size - start, (group + 1) * size - start);
    }
    return mask & selected;
  }

  /// The page at `start`, without the keys at either end that no query sees.
  KeyTile masked_tile(Index start) {
    std::array<std::uint64_t, kQueryBlock> masks{};
    std::uint64_t any = 0;
    for (Index token = first_ / group_, i = 0; i < count_; ++token) {
      const std::uint64_t mask = mask_of(token, start);
      any |= mask;
      for (; i < std::min(count_, (token + 1) * group_ - first_); ++i) masks[i] = mask;
    }
    if (any == 0) return {};
    const int skipped = std::countr_zero(any);
    for (Index i = 0; i < kQueryBlock; ++i) {
      seen_[i] = static_cast<std::uint32_t>(masks[i] >> skipped);
      seen_[kQueryBlock + i] = static_cast<std::uint32_t>(masks[i] >> skipped >> 32);
    }
    return {start + skipped, kPageTokens - std::countl_zero(any) - skipped, seen_.data()};
  }

  const Attention& op_;
  const Span& span_;
  Index group_;
  Index first_;
  Index count_;
  /// The queries' first and last position, and the lowest key of each.
  Index oldest_;
  Index newest_;
  Index seen_by_any_;
  Index seen_by_all_;
  Pages pages_;
  std::array<std::uint32_t, 2 * kQueryBlock> seen_{};
};

}  // namespace graft::cpu
