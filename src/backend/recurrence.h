#pragma once

// The operations that carry a state from token to token. The terms are those of operations.h.

#include <memory>

#include "backend/backend.h"

namespace graft {

class RecurrentOperations {
 public:
  virtual ~RecurrentOperations() = default;
};

}  // namespace graft
