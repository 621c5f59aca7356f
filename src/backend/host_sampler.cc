#include "backend/host_sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "platform/error.h"

namespace graft {

void fail_not_finite() {
  fail("the model's output is not finite; its weights or its adapter's are damaged");
}

TokenId argmax(std::span<const float> logits) {
  // Independent lanes, which the compiler turns into vectors.
  constexpr std::size_t kLanes = 16;
  std::array<float, kLanes> largest;
  largest.fill(-std::numeric_limits<float>::infinity());
  std::array<int, kLanes> broken{};
  const auto offer = [&](std::size_t lane, float logit) {
    largest[lane] = logit > largest[lane] ? logit : largest[lane];
    broken[lane] |= static_cast<int>(std::isnan(logit));
  };
  const std::size_t whole = logits.size() / kLanes * kLanes;
  for (std::size_t at = 0; at < whole; at += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) offer(lane, logits[at + lane]);
  }
  for (const float logit : logits.subspan(whole)) offer(0, logit);
  const float best = std::ranges::max(largest);
  if (!std::isfinite(best) || std::ranges::max(broken) != 0) fail_not_finite();
  const std::size_t lane = std::ranges::find(largest, best) - largest.begin();
  std::size_t first = logits.size();
  if (std::ranges::count(largest, best) == 1) {
    for (first = lane; first < whole && logits[first] != best;) first += kLanes;
  }
  if (first >= whole) first = std::ranges::find(logits, best) - logits.begin();
  return static_cast<TokenId>(first);
}

TokenScores score_token(std::span<const float> logits, TokenId token, Index best_count) {
  const float max_logit = logits[argmax(logits)];
  double total = 0;
  std::vector<ScoredToken> best;
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    total += std::exp(logits[id] - max_logit);
    const bool is_full = std::ssize(best) == best_count;
    if (is_full && (best.empty() || logits[id] <= best.back().logprob)) continue;
    if (is_full) best.pop_back();
    best.insert(std::ranges::upper_bound(best, logits[id], std::greater(), &ScoredToken::logprob),
                {id, logits[id]});
  }
  const auto logprob = [&](float logit) {
    return static_cast<float>(logit - max_logit - std::log(total));
  };
  for (ScoredToken& each : best) each.logprob = logprob(each.logprob);
  return {{token, logprob(logits[token])}, std::move(best)};
}

TokenId Sampler::choose(std::span<const float> logits, const Draw& draw) {
  const DrawOptions& options = draw.options;
  const TokenId best = argmax(logits);
  if (draw.given != Draw::kNoToken) return draw.given;
  if (options.temperature == 0) return best;

  candidates_.clear();
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    const float weight =
        std::exp(static_cast<float>((logits[id] - logits[best]) / options.temperature));
    if (weight > 0) candidates_.push_back({weight, id});
  }
  keep_top_k(options.top_k);
  keep_top_p(options.top_p);
  std::erase_if(candidates_, [&](Candidate c) { return c.weight < options.min_p; });
  double left = draw.uniform * total_weight();
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.id;
  }
  return candidates_.back().id;
}

void Sampler::keep_top_k(Index top_k) {
  if (top_k == 0 || top_k >= std::ssize(candidates_)) return;
  const auto last = candidates_.begin() + top_k - 1;
  std::ranges::nth_element(candidates_, last, std::greater(), &Candidate::weight);
  // Ties with the last one stay, as in transformers.
  std::erase_if(candidates_, [min = last->weight](Candidate c) { return c.weight < min; });
  std::ranges::sort(candidates_, {}, &Candidate::id);
}

void Sampler::keep_top_p(double top_p) {
  if (top_p == 1) return;
  double wanted = top_p * total_weight();
  // All of these together weigh less than what is cut, so they need no sorting.
  const double light = (1 - top_p) / static_cast<double>(candidates_.size());
  std::erase_if(candidates_, [light](Candidate c) { return c.weight < light; });
  std::ranges::stable_sort(candidates_, std::greater(), &Candidate::weight);
  std::size_t kept = 0;
  while (kept < candidates_.size() && wanted > 0) wanted -= candidates_[kept++].weight;
  candidates_.resize(kept);
}

double Sampler::total_weight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

}  // namespace graft
