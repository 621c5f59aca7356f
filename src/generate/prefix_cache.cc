#include "generate/prefix_cache.h"

#include <algorithm>

#include "platform/error.h"

namespace graft {

PrefixCache::Key PrefixCache::key_of(const Prefix& before, std::span<const TokenId> tokens) {
  Key key{before, {}};
  std::ranges::copy(tokens.first(kPageTokens), key.second.begin());
  return key;
}

std::vector<PrefixCache::Page> PrefixCache::find(Prefix start,
                                                 std::span<const TokenId> tokens) const {
  std::vector<Page> pages;
  for (; std::ssize(tokens) >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    const auto found = known_.find(key_of(start, tokens));
    if (found == known_.end()) break;
    pages.push_back(found->second);
    start = after(found->second);
  }
  return pages;
}

PrefixCache::Prefix PrefixCache::after(Page page) const {
  const Entry& entry = entries_[page];
  Prefix prefix = entry.key.value()->first.first;
  prefix.last_page = entry.serial;
  return prefix;
}

PrefixCache::Page PrefixCache::publish(Page page, const Prefix& before,
                                       std::span<const TokenId> tokens) {
  const auto [place, fresh] = known_.try_emplace(key_of(before, tokens), page);
  if (fresh) {
    entries_[page].key = place;
    entries_[page].serial = ++clock_;
  }
  return place->second;
}

PrefixCache::Page PrefixCache::take() {
  Page page = 0;
  if (!cache_.pages().empty()) {
    page = cache_.pages().take();
    if (page >= std::ssize(entries_)) entries_.resize(page + 1);
  } else {
    ensure(!idle_.empty(), "a page to be available");
    page = idle_.extract(idle_.begin()).mapped();
    known_.erase(entries_[page].key.value());
    if (has_state_after(page)) release_state(drop_state(page));
  }
  entries_[page] = {.holders = 1};
  ++held_;
  return page;
}

void PrefixCache::hold(Page page) {
  Entry& entry = entries_[page];
  if (entry.holders++ > 0) return;
  idle_.erase(entry.idle_since);
  ++held_;
}

void PrefixCache::release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders > 0) return;
  --held_;
  if (!entry.key) return cache_.pages().give_back(page);
  entry.idle_since = ++clock_;
  idle_.emplace(entry.idle_since, page);
}

std::optional<PrefixCache::StateRow> PrefixCache::state_after(Page page) {
  if (has_state_after(page)) keep_state(page, drop_state(page));
  return entries_[page].state;
}

void PrefixCache::keep_state(Page page, StateRow row) {
  entries_[page].state = row;
  entries_[page].state_used = ++clock_;
  with_state_.emplace(clock_, page);
}

PrefixCache::StateRow PrefixCache::drop_state(Page page) {
  with_state_.erase(entries_[page].state_used);
  return std::exchange(entries_[page].state, std::nullopt).value();
}

std::optional<PrefixCache::StateRow> PrefixCache::take_state() {
  if (!cache_.state_rows().empty()) return cache_.state_rows().take();
  if (with_state_.empty()) return std::nullopt;
  return drop_state(with_state_.begin()->second);
}

}  // namespace graft
