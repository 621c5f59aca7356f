#include "generate/logit_rules.h"

namespace graft {

Penalties::Penalties(const LogitRules& rules, std::span<const TokenId> prompt) : rules_(rules) {
  if (rules.repetition_penalty == 1) return;
  for (const TokenId token : prompt) counts_[token] = 0;
}

void Penalties::apply(std::span<float> logits) const {
  for (const auto& [token, bias] : rules_.bias) logits[token] += bias;
  for (const auto& [token, count] : counts_) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / rules_.repetition_penalty : logit * rules_.repetition_penalty;
    if (count == 0) continue;
    logit -= rules_.presence_penalty + static_cast<float>(count) * rules_.frequency_penalty;
  }
}

void Penalties::count(TokenId token) {
  if (rules_.any()) ++counts_[token];
}

}  // namespace graft
