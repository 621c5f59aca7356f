#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/random.h"

namespace graft {

/// A flat hash map from two non-negative integers, sized once.
template <class Value>
class PairMap {
 public:
  explicit PairMap(std::size_t capacity = 0) : slots_(std::bit_ceil(capacity * 3 / 2 + 1)) {}

  /// Adds a default Value if the pair is new.
  Value& insert(std::int32_t left, std::int32_t right) {
    Slot& slot = slots_[place(key(left, right))];
    slot.key = key(left, right);
    return slot.value;
  }

  /// A default Value if the pair is missing.
  Value find(std::int32_t left, std::int32_t right) const {
    return slots_[place(key(left, right))].value;
  }

 private:
  static constexpr std::uint64_t kFree = ~std::uint64_t{0};

  struct Slot {
    std::uint64_t key = kFree;
    Value value{};
  };

  static std::uint64_t key(std::uint64_t left, std::uint64_t right) { return left << 32 | right; }

  std::size_t place(std::uint64_t wanted) const {
    const std::size_t mask = slots_.size() - 1;
    std::size_t at = scramble(wanted) & mask;
    while (slots_[at].key != wanted && slots_[at].key != kFree) at = (at + 1) & mask;
    return at;
  }

  std::vector<Slot> slots_;
};

}  // namespace graft
