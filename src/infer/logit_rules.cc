#include "infer/logit_rules.h"

#include <algorithm>
#include <cmath>

#include "infer/sampler.h"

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

TokenScores score_token(std::span<const float> logits, TokenId token, Index best_count) {
  const float most = logits[likeliest(logits)];
  double total = 0;
  std::vector<ScoredToken> best;
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    total += std::exp(logits[id] - most);
    const bool is_full = std::ssize(best) == best_count;
    if (is_full && (best.empty() || logits[id] <= best.back().logprob)) continue;
    if (is_full) best.pop_back();
    best.insert(std::ranges::upper_bound(best, logits[id], std::greater(), &ScoredToken::logprob),
                {id, logits[id]});
  }
  const auto logprob = [&](float logit) {
    return static_cast<float>(logit - most - std::log(total));
  };
  for (ScoredToken& each : best) each.logprob = logprob(each.logprob);
  return {{token, logprob(logits[token])}, std::move(best)};
}

}  // namespace graft
