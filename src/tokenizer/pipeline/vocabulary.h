#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace graft {

inline constexpr TokenId kNoToken = -1;

/// Tokens by id, and ids by token.
class Vocabulary {
 public:
  /// An empty string marks an id without a token. Throws InputError if a token occurs twice.
  explicit Vocabulary(std::vector<std::string> tokens);

  /// One more than the largest id.
  TokenId size() const { return static_cast<TokenId>(tokens_.size()); }
  /// How many ids have a token.
  TokenId count() const { return count_; }

  /// Empty if `id` has no token.
  std::string_view token(TokenId id) const {
    return id >= 0 && id < size() ? tokens_[id] : std::string_view();
  }

  /// kNoToken if there is none.
  TokenId find(std::string_view token) const;

 private:
  struct Slot {
    /// The hash's upper half, which spares most visits to `tokens_`.
    std::uint32_t tag = 0;
    TokenId id = kNoToken;
  };

  std::size_t place(std::string_view token, std::uint64_t hash) const;

  std::vector<std::string> tokens_;
  std::vector<Slot> slots_;
  TokenId count_ = 0;
};

}  // namespace graft
