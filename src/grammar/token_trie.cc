#include "grammar/token_trie.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <string_view>
#include <utility>

namespace graft::grammar {

bool TokenSet::has_any_below(std::size_t end) const {
  const auto word = std::ranges::find_if(words_, [](std::uint64_t bits) { return bits != 0; });
  return word != words_.end() &&
         (word - words_.begin()) * kWordBits + std::countr_zero(*word) < end;
}

void TokenSet::mask(std::span<float> logits) const {
  constexpr float kNever = -std::numeric_limits<float>::infinity();
  const std::size_t whole_words = std::min(words_.size(), logits.size() / kWordBits);
  for (std::size_t i = 0; i < whole_words; ++i) {
    float* const group = &logits[i * kWordBits];
    if (words_[i] == 0) {
      std::fill_n(group, kWordBits, kNever);
      continue;
    }
    for (std::uint64_t absent = ~words_[i]; absent != 0; absent &= absent - 1) {
      group[std::countr_zero(absent)] = kNever;
    }
  }
  for (std::size_t token = whole_words * kWordBits; token < logits.size(); ++token) {
    const std::size_t word = token / kWordBits;
    if (word >= words_.size() || (words_[word] & bit(token)) == 0) logits[token] = kNever;
  }
}

TokenTrie::TokenTrie(std::vector<TokenId> tokens, std::span<const std::string> bytes)
    : nodes_(1), tokens_(std::move(tokens)) {
  std::ranges::sort(tokens_, [&](TokenId a, TokenId b) { return bytes[a] < bytes[b]; });
  // The nodes of the previous token, without the root.
  std::vector<std::size_t> path;
  const auto leave_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes_[path.back()].after = nodes_.size();
  };
  std::string_view previous;
  for (const TokenId token : tokens_) {
    const std::string_view text = bytes[token];
    leave_to(std::ranges::mismatch(text, previous).in1 - text.begin());
    for (const char byte : text.substr(path.size())) {
      path.push_back(nodes_.size());
      nodes_.push_back({.tokens_end = nodes_.back().tokens_end,
                        .depth = static_cast<std::uint32_t>(path.size()),
                        .byte = static_cast<std::uint8_t>(byte)});
    }
    ++nodes_.back().tokens_end;
    longest_ = std::max(longest_, text.size());
    previous = text;
  }
  leave_to(0);
}

void TokenTrie::collect(Matcher& matcher, TokenSet& allowed) const {
  std::vector<Matcher::State> state_at_depth(longest_ + 1, matcher.current());
  for (std::size_t i = 1; i < nodes_.size();) {
    const Node& node = nodes_[i];
    const Matcher::State state = matcher.next(state_at_depth[node.depth - 1], node.byte);
    if (state == Matcher::kDead) {
      i = node.after;
      continue;
    }
    state_at_depth[node.depth] = state;
    for (std::size_t at = nodes_[i - 1].tokens_end; at < node.tokens_end; ++at) {
      allowed.insert(tokens_[at]);
    }
    ++i;
  }
}

}  // namespace graft::grammar
