#pragma once

// Routing tokens to experts, running them, and combining what they give. The terms are those of
// operations.h.

#include <memory>

#include "backend/backend.h"

namespace graft {

class ExpertOperations {
 public:
  virtual ~ExpertOperations() = default;
};

}  // namespace graft
