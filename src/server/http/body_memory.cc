#include "server/http/body_memory.h"

#include <algorithm>

#include "platform/process.h"

namespace graft::server {
namespace {

constexpr std::size_t kBodiesBytes = 64'000'000;
// Parsed token ids take this many times their text, as does one long word while it is merged.
constexpr std::size_t kBodyGrowth = 32;
// Leaves room for ordinary requests beside one of the largest, which is never tokenised whole
// unless it nearly fits the context.
constexpr std::size_t kMaxReserved = 48'000'000;

}  // namespace

BodyMemory::BodyMemory() { limit_heap_growth(); }

std::shared_ptr<void> BodyMemory::take(std::size_t body_bytes,
                                       std::chrono::steady_clock::time_point deadline) {
  const std::size_t bytes = std::min(kBodyGrowth * body_bytes, kMaxReserved);
  std::unique_lock lock(mutex_);
  if (!freed_.wait_until(lock, deadline, [&] { return taken_ + bytes <= kBodiesBytes; })) return {};
  taken_ += bytes;
  lock.unlock();
  return {this, [this, bytes](void* /*memory*/) {
            if (bytes == kMaxReserved) trim_heap();
            const std::scoped_lock own(mutex_);
            taken_ -= bytes;
            freed_.notify_all();
          }};
}

}  // namespace graft::server
