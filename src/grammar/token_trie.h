#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"
#include "grammar/matcher.h"

namespace graft::grammar {

/// A bit for each token.
class TokenSet {
 public:
  explicit TokenSet(std::size_t tokens) : words_((tokens + kWordBits - 1) / kWordBits) {}

  void insert(std::size_t token) { words_[token / kWordBits] |= bit(token); }
  void erase(std::size_t token) { words_[token / kWordBits] &= ~bit(token); }
  bool has_any_below(std::size_t end) const;
  /// Sets the logit of each token that is not in the set to minus infinity.
  void mask(std::span<float> logits) const;

 private:
  static constexpr std::size_t kWordBits = 64;
  static std::uint64_t bit(std::size_t token) { return std::uint64_t{1} << token % kWordBits; }

  std::vector<std::uint64_t> words_;
};

/// Tokens by their bytes, laid out so that a walk reads memory in order and skips whole branches.
class TokenTrie {
 public:
  TokenTrie() = default;
  /// `bytes` is indexed by id, and is not empty for any of `tokens`.
  TokenTrie(std::vector<TokenId> tokens, std::span<const std::string> bytes);

  /// Inserts each token that `matcher` can read next.
  void collect(Matcher& matcher, TokenSet& allowed) const;

 private:
  struct Node {
    /// The first node that is not below this one.
    std::uint32_t after = 0;
    /// Where the tokens that end here end in `tokens_`. They begin where the previous node's end.
    std::uint32_t tokens_end = 0;
    std::uint32_t depth = 0;
    std::uint8_t byte = 0;
  };

  /// In preorder, from the root.
  std::vector<Node> nodes_;
  std::vector<TokenId> tokens_;
  std::size_t longest_ = 0;
};

}  // namespace graft::grammar
