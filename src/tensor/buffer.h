#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace graft {

/// Memory of some backend, freed with its last owner.
using Buffer = std::shared_ptr<std::byte>;

/// Zeroed, page-aligned host memory that becomes resident only when touched.
Buffer allocate_host(std::int64_t bytes);

}  // namespace graft
