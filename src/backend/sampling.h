#pragma once

// Choosing tokens where their logits lie. The terms are those of operations.h.

#include "backend/backend.h"
#include "base/token.h"

namespace graft {

/// See SamplingOptions.
struct DrawOptions {
  double temperature = 0;
  double top_p = 1;
  Index top_k = 0;
  double min_p = 0;
};

/// What is wanted of one row of logits.
///
/// Temperature 0 takes the first argmax. Otherwise top-k keeps its ties, top-p cuts ties
/// by id, and the token is the one at which the remaining weights add up to the fraction
/// `uniform` of their sum: from the most likely down with top-p, else by id.
struct Draw {
  static constexpr TokenId kNoToken = -1;
  static constexpr Index kUnscored = -1;

  DrawOptions options;
  double uniform = 0;  // in [0, 1)
  /// Unless kUnscored, the token's log-probability is wanted, and that many of the most likely with
  /// theirs. These are the model's own: no option changes them.
  Index best_count = kUnscored;
  /// If set, this token is taken and none is drawn.
  TokenId given = kNoToken;
  Index row = 0;
};

struct Sample {
  static constexpr auto kGroup = &Backend::sampling;

  Matrix logits;  // [rows, vocabulary], f32
  std::span<const Draw> draws;
  /// [draws, at least columns_for(best_count)], f32: pairs of an id and a log-probability, first
  /// the token's and then the most likely in order. Only what is wanted is written. If a logit is
  /// NaN or the largest is infinite, that is the id kNoToken alone.
  Matrix results;

  static constexpr Index columns_for(Index best_count) {
    return best_count == Draw::kUnscored ? 1 : 2 * (1 + best_count);
  }
};

void check(const Sample& op, DType compute);

class SamplingOperations {
 public:
  virtual ~SamplingOperations() = default;

  virtual void run(const Sample& op) = 0;
};

}  // namespace graft
