#include "tensor/buffer.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/units.h"
#include "platform/error.h"
#include "platform/file.h"
#include "platform/process.h"

namespace graft {

Buffer allocate_host(std::int64_t bytes) {
  const auto length = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  Buffer memory = allocate_pages(length);
  if (!memory) fail("cannot allocate {}: {}", format_bytes(length), errno_text());
  return memory;
}

struct BufferRecycler::Spares {
  static constexpr std::size_t kMaxCount = 2;

  std::mutex mutex;
  std::vector<std::pair<std::int64_t, Buffer>> by_size;
};

BufferRecycler::BufferRecycler() : spares_(std::make_shared<Spares>()) {
  spares_->by_size.reserve(Spares::kMaxCount);
}

Buffer BufferRecycler::take(std::int64_t bytes) const {
  Buffer memory;
  {
    const std::scoped_lock lock(spares_->mutex);
    auto& spares = spares_->by_size;
    const auto found =
        std::ranges::find_if(spares, [&](const auto& s) { return s.first == bytes; });
    if (found != spares.end()) {
      memory = std::move(found->second);
      spares.erase(found);
    }
  }
  if (!memory) memory = allocate_host(bytes);
  return {memory.get(), [spares = spares_, bytes, memory](std::byte* /*start*/) {
            const std::scoped_lock lock(spares->mutex);
            if (spares->by_size.size() == Spares::kMaxCount)
              spares->by_size.erase(spares->by_size.begin());
            spares->by_size.emplace_back(bytes, memory);
          }};
}

}  // namespace graft
