#pragma once

#include <cstddef>

#include "platform/error.h"

namespace graft::grammar {

/// Bounds the time and memory of work whose size a client chooses. A step is about the cost of one
/// look-up in a map.
class Budget {
 public:
  static constexpr std::size_t kSteps = 2'000'000;

  void spend(std::size_t steps) {
    spent_ += steps;
    if (spent_ > kSteps) fail_input("the grammar is too complex: it takes over {} steps", kSteps);
  }

 private:
  std::size_t spent_ = 0;
};

}  // namespace graft::grammar
