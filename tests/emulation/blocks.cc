#include "emulation/blocks.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstring>
#include <vector>

#include "base/random.h"
#include "emulation/device.h"

uint3 threadIdx;
uint3 blockIdx;
uint3 blockDim;
uint3 gridDim;

namespace graft::emulation {
namespace {

using boost::context::fiber;

enum class State : std::uint8_t { Ready, AtWarp, AtBlock, AtCluster, Waiting, Done };

struct Thread {
  fiber stack;
  fiber scheduler;
  State state = State::Done;
  uint3 index{};
  void* own = nullptr;
  void (*action)(const LaneData&) = nullptr;
  const FunctionRef<bool()>* awaited = nullptr;
  unsigned block = 0;
  Unfinished unfinished;

  void pause(State next) {
    state = next;
    scheduler = std::move(scheduler).resume();
  }
};

class Multiprocessor {
 public:
  void run_grid(uint3 grid, uint3 block, unsigned cluster, std::size_t shared_bytes,
                FunctionRef<void()> kernel) {
    kernel_ = &kernel;
    gridDim = grid;
    blockDim = block;
    each_ = block.x * block.y;
    count_ = each_ * cluster;
    require(each_ % kLanes == 0 && block.z == 1, "a block of whole warps");
    while (threads_.size() < count_) add_thread();
    for (unsigned i = 0; i < count_; ++i) {
      threads_[i]->index = {i % block.x, i % each_ / block.x, 0};
      threads_[i]->block = i / each_;
    }
    order_ = random_.next();
    memories.assign(cluster, std::vector<std::byte>(shared_bytes));
    const std::size_t clusters = std::size_t{grid.x} * grid.y * grid.z / cluster;
    for (std::size_t turn = 0; turn < clusters; ++turn) {
      const std::size_t number = in_order(turn, clusters, 0) * cluster;
      first_block_ = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y),
                      unsigned(number / grid.x / grid.y)};
      run_cluster();
    }
  }

  Thread* running = nullptr;
  std::vector<std::vector<std::byte>> memories;

 private:
  std::size_t in_order(std::size_t turn, std::size_t count, int level) const {
    return (order_ >> level & 1) == 0 ? turn : count - 1 - turn;
  }

  void add_thread() {
    // Sizes that differ keep the stacks' tops out of each other's cache sets.
    const std::size_t skew = threads_.size() % 64 * 64;
    boost::context::protected_fixedsize_stack stacks(1 << 19);
    const boost::context::stack_context room = stacks.allocate();
    const boost::context::preallocated top(static_cast<char*>(room.sp) - 4 * skew,
                                           room.size - 4 * skew, room);
    Thread* thread = threads_.emplace_back(std::make_unique<Thread>()).get();
    thread->stack =
        fiber(std::allocator_arg, top, stacks, [this, thread](fiber&& scheduler) -> fiber {
          thread->scheduler = std::move(scheduler);
          while (true) {
            (*kernel_)();
            const auto& [copies, groups, matmuls, stores] = thread->unfinished;
            require(copies.empty() && groups.empty() && matmuls.empty() && stores.empty(),
                    "a thread to wait for all that it started");
            thread->pause(State::Done);
          }
        });
  }

  void run_cluster() {
    for (auto& memory : memories) std::ranges::fill(memory, std::byte{0xff});
    const std::span all = std::span(threads_).first(count_);
    for (const auto& thread : all) thread->state = State::Ready;
    for (bool moved = true; moved;) {
      moved = false;
      for (std::size_t turn = 0; turn < count_ / kLanes; ++turn)
        moved |= run_warp(in_order(turn, count_ / kLanes, 1));
      for (unsigned i = 0; i < count_; i += each_) release(all.subspan(i, each_), State::AtBlock);
      release(all, State::AtCluster);
    }
    require(std::ranges::all_of(all, [](const auto& one) { return one->state == State::Done; }),
            "no thread to wait for ever");
  }

  static void release(std::span<const std::unique_ptr<Thread>> threads, State barrier) {
    for (const auto& one : threads) {
      if (one->state != barrier && one->state != State::Done) return;
    }
    for (const auto& one : threads) {
      if (one->state == barrier) one->state = State::Ready;
    }
  }

  /// Tells whether any of its lanes ran.
  bool run_warp(std::size_t warp) {
    const auto* lanes = &threads_[warp * kLanes];
    blockIdx = {first_block_.x + lanes[0]->block, first_block_.y, first_block_.z};
    for (bool moved = false;;) {
      int meeting = 0;
      bool waits = false;
      LaneData data;
      for (std::size_t turn = 0; turn < kLanes; ++turn) {
        const std::size_t lane = in_order(turn, kLanes, 2);
        running = lanes[lane].get();
        threadIdx = running->index;
        if (running->state == State::Ready ||
            (running->state == State::Waiting && (*running->awaited)())) {
          running->stack = std::move(running->stack).resume();
          moved = true;
        }
        waits |= running->state == State::Waiting;
        meeting += running->state == State::AtWarp ? 1 : 0;
        data[lane] = running->own;
      }
      if (meeting == 0 || waits) return moved;
      const auto agrees = [&](const auto& lane) { return lane->action == running->action; };
      require(meeting == kLanes && std::all_of(lanes, lanes + kLanes, agrees),
              "all lanes of a warp to reach the same collective instruction");
      running->action(data);
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane]->state = State::Ready;
    }
  }

  std::vector<std::unique_ptr<Thread>> threads_;
  /// In a block, and in a cluster.
  unsigned each_ = 0;
  unsigned count_ = 0;
  uint3 first_block_{};
  const FunctionRef<void()>* kernel_ = nullptr;
  Random random_{1};
  std::uint64_t order_ = 0;
};

// Its threads never end, so neither does it.
Multiprocessor* const kProcessor = new Multiprocessor;

}  // namespace

void run_grid(uint3 grid, uint3 block, unsigned cluster, std::size_t shared_bytes,
              FunctionRef<void()> kernel) {
  kProcessor->run_grid(grid, block, cluster, shared_bytes, kernel);
}

unsigned block_in_cluster() { return kProcessor->running->block; }
std::span<std::byte> block_memory() { return kProcessor->memories[block_in_cluster()]; }

std::byte* in_block(const void* shared, int block) {
  return kProcessor->memories.at(block).data() +
         (static_cast<const std::byte*>(shared) - block_memory().data());
}

void meet_warp(void* own, void (*action)(const LaneData&)) {
  Thread& thread = *kProcessor->running;
  thread.own = own;
  thread.action = action;
  thread.pause(State::AtWarp);
}

void wait_until(FunctionRef<bool()> done) {
  if (done()) return;
  kProcessor->running->awaited = &done;
  kProcessor->running->pause(State::Waiting);
}

void Unfinished::land_copies() {
  constexpr std::size_t kBytes = 16;
  for (const auto& [to, from] : copies) {
    from != nullptr ? std::memcpy(to, from, kBytes) : std::memset(to, 0, kBytes);
  }
  copies.clear();
}

Unfinished& unfinished() { return kProcessor->running->unfinished; }

void meet_cluster() { kProcessor->running->pause(State::AtCluster); }

}  // namespace graft::emulation

// NOLINTNEXTLINE(bugprone-reserved-identifier)
void __syncthreads() {
  graft::emulation::kProcessor->running->pause(graft::emulation::State::AtBlock);
}
