#pragma once

#include <memory>

#include "backend/backend.h"

namespace graft {

/// Every operation as plain loops in double precision: the definition that other backends are
/// tested against.
std::unique_ptr<Backend> make_reference_backend(DType compute_type);

}  // namespace graft
