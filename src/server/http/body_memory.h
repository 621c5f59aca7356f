#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>

namespace graft::server {

/// Bounds the memory of the requests that are being read, parsed and tokenised: large ones take
/// turns. Any thread may call it.
class BodyMemory {
 public:
  /// A body up to this size needs no reservation, and so never waits for another.
  static constexpr std::size_t kFreeBytes = 16 << 10;

  BodyMemory();

  /// Room to work on a body of that size, for as long as the result lives. Null at the deadline.
  std::shared_ptr<void> take(std::size_t body_bytes,
                             std::chrono::steady_clock::time_point deadline);

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::size_t taken_ = 0;
};

}  // namespace graft::server
