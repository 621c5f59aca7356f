#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace graft {

/// Runs loops on a fixed set of threads, of which the caller is one.
///
/// Each worker starts on its own contiguous share, so neighbouring tasks share a cache, and then
/// takes from the far end of others' shares. A loop ends when its tasks have, so a worker that the
/// system has not scheduled holds nobody up.
class ThreadPool {
 public:
  using Body = FunctionRef<void(std::int64_t task, int worker)>;

  enum class Order : std::uint8_t {
    Rising,
    /// Each two workers start at opposite ends of their joint share and go on until they meet. So
    /// neither jumps, and what one has prepared for a run of tasks is seldom prepared by both.
    Meeting,
  };

  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  /// Calls `body` for each task in [0, count), then rethrows one exception if any was thrown.
  /// Loops neither nest nor overlap.
  void run(std::int64_t count, Body body, Order order = Order::Rising);

 private:
  struct alignas(64) Share {
    /// The first task in the low half and the end in the high half, to claim from either side.
    std::atomic<std::uint64_t> range{0};
  };

  void serve(int worker);
  void drain(int worker);
  void stop();

  std::vector<Share> shares_;
  const Body* body_ = nullptr;
  std::atomic<Order> order_{Order::Rising};
  alignas(64) std::atomic<std::uint32_t> loops_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<std::int32_t> unfinished_{0};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace graft
