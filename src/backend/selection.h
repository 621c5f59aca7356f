#pragma once

// Choosing the keys that sparse attention reads. The terms are those of operations.h.

#include "backend/backend.h"

namespace graft {

/// A small key for each token, in groups of consecutive positions. The row of a whole group's last
/// token holds the group's key instead of its own, which nothing needs by then.
struct GroupedKeys {
  Matrix keys;  // [tokens or KV cache rows, size], compute
  std::span<const Span> spans;
  Index group = 1;

  Index tokens() const { return spans.empty() ? 0 : spans.back().begin + spans.back().length; }

  constexpr Index group_row(const Span& span, Index index) const {
    return span.key_row((index + 1) * group - 1);
  }
};

/// Makes the key of each group whose last token is in a span: the mean of its tokens' keys, through
/// RMSNorm, and rotated as Rope would at the group's first position.
struct PoolKeys {
  static constexpr auto kGroup = &Backend::selection;

  GroupedKeys grouped;
  Matrix weight;  // [1, size]
  float epsilon = 0;
  float offset = 0;  // added to each weight
  std::span<const float> frequencies;
  float magnitude = 1;
};

/// Opens to each query the `budget` best of the whole groups that end at or before it, and the
/// unfinished one if it is in that. A group's score is the sum over the heads of
/// max(0, query . key), and ties go to the earlier group.
struct SelectGroups {
  static constexpr auto kGroup = &Backend::selection;
  static constexpr Index kWordBits = 32;

  GroupedKeys grouped;
  Matrix queries;  // [tokens, heads * size], compute
  Index budget = 0;
  Matrix words;  // [tokens, a bit for each group]: dense f32 memory, to hold KeySelection's words

  std::uint32_t* words_of(Index row) const {
    return reinterpret_cast<std::uint32_t*>(words.at(row));
  }
};

void check(const PoolKeys& op, DType compute);
void check(const SelectGroups& op, DType compute);

class SelectionOperations {
 public:
  virtual ~SelectionOperations() = default;

  virtual void run(const PoolKeys& op) = 0;
  virtual void run(const SelectGroups& op) = 0;
};

}  // namespace graft
