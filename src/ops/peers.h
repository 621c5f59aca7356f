#pragma once

#include <cstdint>
#include <vector>

#include "comm/communicator.h"

namespace graft {

/// The bytes that a rank receives, by the kind of parallelism that moves them.
struct Traffic {
  Index tensor = 0;
  Index experts = 0;
  Index stages = 0;
  Index shards = 0;
  Index replicas = 0;
};

/// The other ranks that take part in a pass.
struct Peers {
  /// They run the same tokens, each with a part of every sublayer and of the vocabulary.
  RankGroup tensor;
  Range vocabulary;
  /// They run other tokens, and each has an even part of every layer's experts.
  RankGroup experts;
  /// They run the other blocks.
  RankGroup stages;

  /// Of the latest pass, be it a rehearsal.
  Traffic traffic;

  /// Host memory. The tokens and labels as this rank's vocabulary numbers them last the pass.
  std::vector<std::int32_t> own_tokens;
  std::vector<std::int32_t> own_labels;
  std::vector<std::int32_t> integers;
  std::vector<float> floats;
  std::vector<Range> ranges;
};

}  // namespace graft
