#pragma once

#include <map>
#include <span>

#include "base/token.h"

namespace graft {

/// Changes to the logits before a token is drawn.
struct LogitRules {
  std::map<TokenId, float> bias;
  /// As in transformers, on the prompt's tokens too.
  float repetition_penalty = 1;
  /// As OpenAI defines them, on the answer's tokens alone.
  float presence_penalty = 0;
  float frequency_penalty = 0;

  bool any() const {
    return !bias.empty() || repetition_penalty != 1 || presence_penalty != 0 ||
           frequency_penalty != 0;
  }
};

/// The rules as they stand for one answer.
class Penalties {
 public:
  /// `rules` must outlive it.
  Penalties(const LogitRules& rules, std::span<const TokenId> prompt);

  void apply(std::span<float> logits) const;
  void count(TokenId token);

 private:
  const LogitRules& rules_;
  /// How often the answer has each token that it or the prompt has.
  std::map<TokenId, int> counts_;
};

}  // namespace graft
