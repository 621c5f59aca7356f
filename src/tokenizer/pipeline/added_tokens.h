#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/text_range.h"
#include "base/token.h"
#include "tokenizer/pipeline/pair_map.h"

namespace graft {

/// A token that is cut out of a text before BPE sees the rest.
struct AddedToken {
  std::string text;
  bool special = false;
  /// Looked for after the normalizer has run, in its own normalized spelling.
  bool normalized = false;
  /// Not found next to a letter or digit.
  bool single_word = false;
  /// Takes the white space on that side with it.
  bool lstrip = false;
  bool rstrip = false;
};

/// Finds added tokens in a text: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  struct Entry {
    AddedToken token;
    TokenId id = 0;
  };

  struct Match {
    TokenId id = 0;
    /// With the white space that the token takes.
    TextRange range;
  };

  /// Decides whether a special token spelt at that place counts as the token.
  using SpecialFilter = std::function<bool(TextRange)>;

  AddedTokenFinder() = default;
  explicit AddedTokenFinder(std::vector<Entry> entries);

  bool has_special() const { return has_special_; }

  /// `text` is valid UTF-8.
  std::vector<Match> find(std::string_view text, const SpecialFilter& accept) const;

 private:
  const Entry* longest_at(std::string_view text) const;

  std::vector<Entry> entries_;
  std::bitset<256> first_bytes_;
  /// A trie: from a node and a byte to a node. The root is 0.
  PairMap<std::int32_t> children_;
  /// By node: the entry that ends there, or -1.
  std::vector<std::int32_t> entry_of_node_;
  bool has_special_ = false;
};

}  // namespace graft
