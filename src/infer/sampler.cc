#include "infer/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/random.h"

namespace graft {

TokenId likeliest(std::span<const float> logits) {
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
  if (!std::isfinite(best) || std::ranges::max(broken) != 0) {
    fail("the model's output is not finite; its weights or its adapter's are damaged");
  }
  const std::size_t lane = std::ranges::find(largest, best) - largest.begin();
  std::size_t first = logits.size();
  if (std::ranges::count(largest, best) == 1) {
    for (first = lane; first < whole && logits[first] != best;) first += kLanes;
  }
  if (first >= whole) first = std::ranges::find(logits, best) - logits.begin();
  return static_cast<TokenId>(first);
}

Sampler::Sampler(const SamplingOptions& options) : options_(options) {
  if (options.max_tokens < 1) fail_input("--max-tokens must be at least 1");
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    fail_input("--temperature must be 0 or more");
  }
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    fail_input("--top-p must be above 0 and at most 1");
  }
  const bool is_share = options.min_p >= 0 && options.min_p <= 1;
  if (!is_share) fail_input("min_p must be from 0 to 1");
  if (options.top_k < 0) fail_input("--top-k must be 0, for no limit, or more");
}

TokenId Sampler::choose(std::span<const float> logits, std::uint64_t key) {
  const TokenId best = likeliest(logits);
  if (options_.temperature == 0) return best;

  candidates_.clear();
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    const float weight =
        std::exp(static_cast<float>((logits[id] - logits[best]) / options_.temperature));
    if (weight > 0) candidates_.push_back({weight, id});
  }
  keep_top_k();
  keep_top_p();
  std::erase_if(candidates_, [this](Candidate c) { return c.weight < options_.min_p; });
  double draw = Random(key).uniform() * total_weight();
  for (const Candidate& candidate : candidates_) {
    draw -= candidate.weight;
    if (draw < 0) return candidate.id;
  }
  return candidates_.back().id;
}

void Sampler::keep_top_k() {
  if (options_.top_k == 0 || options_.top_k >= std::ssize(candidates_)) return;
  const auto last = candidates_.begin() + options_.top_k - 1;
  std::ranges::nth_element(candidates_, last, std::greater(), &Candidate::weight);
  // Ties with the last one stay, as in transformers.
  std::erase_if(candidates_, [least = last->weight](Candidate c) { return c.weight < least; });
  std::ranges::sort(candidates_, {}, &Candidate::id);
}

void Sampler::keep_top_p() {
  if (options_.top_p == 1) return;
  double wanted = options_.top_p * total_weight();
  // All of these together weigh less than what is cut, so they need no sorting.
  const double light = (1 - options_.top_p) / static_cast<double>(candidates_.size());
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
