#include "backend/reference/reference_backend.h"

#include "backend/reference/loops.h"

namespace graft {

std::unique_ptr<Backend> make_reference_backend(DType compute_type) {
  return std::make_unique<reference::Loops>(compute_type);
}

}  // namespace graft
