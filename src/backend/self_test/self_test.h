#pragma once

// Comparing a backend with the reference loops, on the machine at hand.

#include <string>
#include <vector>

#include "backend/backend.h"

namespace graft {

enum class Thoroughness : std::uint8_t {
  /// Small cases that reach every kernel, in a fraction of a second.
  Quick,
  /// The same, and again at sizes that span several tiles.
  Full,
};

struct Finding {
  std::string operations;
  /// The largest difference in any matrix, as a fraction of that matrix's largest value. Not a
  /// number if a result is not.
  double error = 0;
  double allowed = 0;

  bool agrees() const { return error <= allowed; }
};

std::vector<Finding> run_self_test(Backend& backend, Thoroughness thoroughness);

/// Throws Error, which names the operations, unless the quick self-test agrees.
void require_sound(Backend& backend);

}  // namespace graft
