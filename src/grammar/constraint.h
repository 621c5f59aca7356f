#pragma once

#include <memory>
#include <span>

#include "grammar/grammar.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// A vocabulary by its tokens' bytes. Immutable, safe to use from many threads, and cheap to copy.
class TokenIndex {
 public:
  explicit TokenIndex(const Tokenizer& tokenizer);

 private:
  friend class Constraint;
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

/// Keeps one answer within a grammar, token by token.
class Constraint {
 public:
  Constraint(const Grammar& grammar, const TokenIndex& tokens, std::span<const TokenId> end_tokens);
  Constraint(Constraint&& other) noexcept;
  Constraint& operator=(Constraint&& other) noexcept;
  ~Constraint();

  /// Sets the logit of each token that may not come next to minus infinity. An end token may come
  /// where the text is complete, and no other special token ever. Throws InputError if none may.
  void mask(std::span<float> logits);

  /// For a token that `mask` allowed.
  void accept(TokenId token);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace graft
