#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <latch>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

namespace graft {
namespace {

TEST(ThreadPool, RunsEachTaskOnceInLoopAfterLoop) {
  for (const int threads : {1, 2, 5, 64}) {
    ThreadPool pool(threads);
    for (int count = 0; count < 200; ++count) {
      std::vector<int> runs(count);
      pool.run(
          count, [&](std::int64_t task, int /*worker*/) { ++runs.at(task); },
          count % 3 == 0 ? ThreadPool::Order::Meeting : ThreadPool::Order::Rising);
      ASSERT_EQ(runs, std::vector(count, 1)) << threads << " threads";
    }
  }
}

TEST(ThreadPool, GivesEachThreadItsOwnNumberAndTheCallerZero) {
  constexpr int kThreads = 3;
  ThreadPool pool(kThreads);
  for (int loop = 0; loop < 2; ++loop) {
    std::latch together(kThreads);
    std::vector<std::thread::id> owners(kThreads);
    pool.run(kThreads, [&](std::int64_t /*task*/, int worker) {
      owners.at(worker) = std::this_thread::get_id();
      together.arrive_and_wait();
    });
    EXPECT_EQ(owners[0], std::this_thread::get_id());
    for (const std::thread::id owner : owners) EXPECT_NE(owner, std::thread::id());
    EXPECT_NE(owners[1], owners[2]);
    // The second loop finds the workers asleep.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

TEST(ThreadPool, TakesOverTheShareOfAWorkerThatIsHeldUp) {
  constexpr int kTasks = 100;
  ThreadPool pool(2);
  for (const int slow : {0, kTasks / 2}) {
    std::latch others(kTasks - 1);
    pool.run(kTasks, [&](std::int64_t task, int /*worker*/) {
      if (task == slow) return others.wait();
      others.count_down();
    });
    EXPECT_TRUE(others.try_wait());
  }
}

TEST(ThreadPool, LetsTwoWorkersMeetWithoutAJump) {
  constexpr int kTasks = 100;
  for (const int slow : {0, 1}) {
    ThreadPool pool(2);
    std::latch together(2);
    std::latch others(kTasks - 1);
    std::array<std::vector<std::int64_t>, 2> taken;
    const auto body = [&](std::int64_t task, int worker) {
      if (taken.at(worker).empty()) together.arrive_and_wait();
      taken.at(worker).push_back(worker == 0 ? task : kTasks - 1 - task);
      if (worker == slow) return others.wait();
      others.count_down();
    };
    pool.run(kTasks, body, ThreadPool::Order::Meeting);
    std::vector<std::int64_t> in_a_row(kTasks - 1);
    std::iota(in_a_row.begin(), in_a_row.end(), 0);
    EXPECT_EQ(taken.at(1 - slow), in_a_row);
  }
}

TEST(ThreadPool, RethrowsInTheCallerAndGoesOnWorking) {
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    const auto failing = [](std::int64_t task, int /*worker*/) {
      if (task % 7 == 6) throw std::range_error("a task failed");
    };
    EXPECT_THROW(pool.run(50, failing), std::range_error);
    std::atomic<std::int64_t> sum = 0;
    pool.run(50, [&](std::int64_t task, int /*worker*/) { sum += task; });
    EXPECT_EQ(sum, 50 * 49 / 2);
  }
}

TEST(ThreadPool, HasAtLeastTheCaller) { EXPECT_EQ(ThreadPool(0).size(), 1); }

}  // namespace
}  // namespace graft
