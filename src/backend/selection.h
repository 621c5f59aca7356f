#pragma once

// Choosing the keys that sparse attention reads. The terms are those of operations.h.

#include <memory>

#include "backend/backend.h"

namespace graft {

class SelectionOperations {
 public:
  virtual ~SelectionOperations() = default;
};

}  // namespace graft
