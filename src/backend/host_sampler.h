#pragma once

// What sampling.h defines, for one row of logits on the host.

#include <span>
#include <vector>

#include "backend/sampling.h"

namespace graft {

/// The Error that all of these throw if the logits are not numbers.
[[noreturn]] void fail_not_finite();

/// The first of the largest.
TokenId argmax(std::span<const float> logits);

struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;
};

/// A token's log-probability, and those of the most likely in its place.
struct TokenScores {
  ScoredToken chosen;
  std::vector<ScoredToken> best;
};

TokenScores score_token(std::span<const float> logits, TokenId token, Index best_count);

class Sampler {
 public:
  TokenId choose(std::span<const float> logits, const Draw& draw);

 private:
  struct Candidate {
    float weight;
    TokenId id;
  };

  void keep_top_k(Index top_k);
  void keep_top_p(double top_p);
  double total_weight() const;

  std::vector<Candidate> candidates_;
};

}  // namespace graft
