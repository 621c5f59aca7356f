#pragma once

#include <span>
#include <vector>

#include "base/token.h"
#include "graft/sampling.h"

namespace graft {

/// The first of the largest. Throws Error if the logits are not numbers.
TokenId likeliest(std::span<const float> logits);

class Sampler {
 public:
  /// Throws InputError for an option that is out of range.
  explicit Sampler(const SamplingOptions& options);

  /// `key` decides the draw. Throws Error if the logits are not numbers.
  TokenId choose(std::span<const float> logits, std::uint64_t key);

 private:
  struct Candidate {
    float weight;
    TokenId id;
  };

  void keep_top_k();
  void keep_top_p();
  double total_weight() const;

  SamplingOptions options_;
  std::vector<Candidate> candidates_;
};

}  // namespace graft
