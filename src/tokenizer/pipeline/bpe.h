#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/token.h"
#include "tokenizer/pipeline/pair_map.h"
#include "tokenizer/pipeline/vocabulary.h"

namespace graft {

struct BpeSpec {
  /// By id; empty where an id has no token.
  std::vector<std::string> tokens;
  /// The earliest is applied first.
  std::vector<std::pair<std::string, std::string>> merges;
  /// Stands for a character that has no token. Without it, such a character is dropped.
  std::optional<std::string> unknown;
  /// A run of unknown characters is one token.
  bool fuse_unknown = false;
  /// A character without a token is spelt with the tokens <0x00> to <0xFF>.
  bool byte_fallback = false;
  /// A word that is in the vocabulary is that token, whatever the merges would give.
  bool ignore_merges = false;
};

/// Byte-pair encoding of single words, in time n log n. Safe to use from many threads.
class Bpe {
  static constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

  struct Merge {
    std::uint32_t rank = kNone;
    TokenId result = kNoToken;
  };

  struct Symbol {
    TokenId id = kNoToken;
    std::uint32_t previous = kNone;
    std::uint32_t next = kNone;
    Merge with_next;
  };

 public:
  /// Working memory, for one thread.
  struct Scratch {
    std::vector<Symbol> symbols;
    /// A heap of candidate merges: the rank, then the left symbol's place.
    std::vector<std::uint64_t> queue;
  };

  explicit Bpe(BpeSpec spec);

  const Vocabulary& vocabulary() const { return vocabulary_; }

  /// Appends the ids of `word`, which is valid UTF-8.
  void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const;

 private:
  bool can_cut(std::string_view word, std::size_t at) const;
  void encode_part(std::string_view part, Scratch& scratch, std::vector<TokenId>& ids) const;
  TokenId character_token(std::string_view text, std::size_t at) const;
  void spell(std::string_view part, std::vector<Symbol>& symbols) const;
  void merge(Scratch& scratch) const;

  Vocabulary vocabulary_;
  PairMap<Merge> merges_;
  /// By a left token's last byte and a right token's first: whether any merge joins such a pair.
  std::bitset<1 << 16> joins_;
  /// The tokens of the characters below U+0800.
  std::array<TokenId, 0x800> characters_{};
  std::array<TokenId, 256> fallback_{};
  TokenId unknown_ = kNoToken;
  bool fuse_unknown_;
  bool ignore_merges_;
  /// By id: the token's text has been seen to merge into that very token. Most words are such
  /// tokens. Proving it for all of them while loading would cost more than most runs save.
  mutable std::vector<std::atomic<bool>> merges_whole_;
};

}  // namespace graft
