#pragma once

// Reading and writing several residual streams. The terms are those of operations.h.

#include <memory>

#include "backend/backend.h"

namespace graft {

class StreamOperations {
 public:
  virtual ~StreamOperations() = default;
};

}  // namespace graft
