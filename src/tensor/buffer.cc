#include "tensor/buffer.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace graft {

Buffer allocate_host(std::int64_t bytes) {
  const auto length = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  void* address =
      ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) fail("cannot allocate {}: {}", format_bytes(length), errno_text());
  // A step sweeps hundreds of megabytes, which small pages would pay for in TLB misses.
  ::madvise(address, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address),
          [length](std::byte* start) { ::munmap(start, length); }};
}

}  // namespace graft
