#include "base/thread_pool.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <system_error>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

constexpr std::uint64_t kOneAtEnd = std::uint64_t{1} << 32;

// Operations follow one another within microseconds, far sooner than a sleeping thread wakes. So
// spin first, then yield in case the cores are shared, and only then sleep.
template <class T>
void await_change(const std::atomic<T>& value, T seen) {
  constexpr int kSpins = 500;
  constexpr int kYields = 2000;
  for (int round = 0; round < kSpins + kYields; ++round) {
    if (value.load(std::memory_order_acquire) != seen) return;
    if (round >= kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  value.wait(seen, std::memory_order_acquire);
}

std::optional<std::int64_t> claim(std::atomic<std::uint64_t>& range, bool from_front) {
  std::uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const auto begin = static_cast<std::uint32_t>(seen);
    const auto end = static_cast<std::uint32_t>(seen >> 32);
    if (begin == end) return std::nullopt;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - kOneAtEnd)) {
      return from_front ? begin : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  try {
    for (int worker = 1; worker < size(); ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; lower @threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(std::int64_t count, Body body, Order order) {
  if (count <= 1 || size() == 1) {
    for (std::int64_t task = 0; task < count; ++task) body(task, 0);
    return;
  }
  ensure(count <= std::numeric_limits<std::int32_t>::max(), "fewer than 2^31 tasks");
  body_ = &body;
  order_.store(order, std::memory_order_relaxed);
  unfinished_.store(static_cast<std::int32_t>(count), std::memory_order_relaxed);
  for (int worker = 0; worker < size(); ++worker) {
    const std::uint64_t begin = count * worker / size();
    const std::uint64_t end = count * (worker + 1) / size();
    shares_[worker].range.store(begin + end * kOneAtEnd, std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();
  drain(0);
  while (const std::int32_t left = unfinished_.load(std::memory_order_acquire)) {
    await_change(unfinished_, left);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(int worker) {
  std::uint32_t seen = 0;
  while (true) {
    await_change(loops_, seen);
    seen = loops_.load();
    if (stopping_) return;
    drain(worker);
  }
}

void ThreadPool::drain(int worker) {
  std::int32_t finished = 0;
  // A late worker may see another loop's order, which costs only locality.
  const bool meeting = order_.load(std::memory_order_relaxed) == Order::Meeting;
  for (int offset = 0; offset < size(); ++offset) {
    const int owner = (worker + (worker % 2 == 0 ? offset : size() - offset)) % size();
    const bool falls = meeting && owner % 2 == 1;
    // body_ is read only after a claim, which keeps its loop from ending.
    while (const auto task = claim(shares_[owner].range, (offset == 0) != falls)) {
      try {
        (*body_)(*task, worker);
      } catch (...) {
        const std::scoped_lock lock(failure_mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
      ++finished;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

}  // namespace graft
