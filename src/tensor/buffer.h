#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace graft {

/// Memory of some backend, freed with its last owner.
using Buffer = std::shared_ptr<std::byte>;

/// Zeroed, page-aligned host memory that becomes resident only when touched.
Buffer allocate_host(std::int64_t bytes);

/// Host memory for one version after another of the same thing. New pages cost more than filling
/// them, so the last two buffers to be freed are used again. Any thread may call it.
class BufferRecycler {
 public:
  BufferRecycler();

  /// Page-aligned, with any contents. It may outlive the recycler.
  Buffer take(std::int64_t bytes) const;

 private:
  struct Spares;
  std::shared_ptr<Spares> spares_;
};

}  // namespace graft
