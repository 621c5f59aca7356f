#pragma once

#include <cstdint>

namespace graft::testing {

/// How often any thread has called operator new. Mapped buffers count too, through their owners.
std::int64_t allocation_count();

}  // namespace graft::testing
