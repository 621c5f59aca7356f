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

constexpr std::size_t kCopyBytes = 16;

enum class State : std::uint8_t { Ready, AtWarp, AtBlock, Done };

struct Thread {
  fiber stack;
  fiber scheduler;
  State state = State::Done;
  uint3 index{};
  void* own = nullptr;
  void (*action)(const LaneData&) = nullptr;
  std::vector<std::pair<void*, const void*>> copies;

  void pause(State next) {
    state = next;
    scheduler = std::move(scheduler).resume();
  }
};

class Multiprocessor {
 public:
  void run_grid(uint3 grid, uint3 block, std::size_t shared_bytes, FunctionRef<void()> kernel) {
    kernel_ = &kernel;
    gridDim = grid;
    blockDim = block;
    count_ = block.x * block.y;
    require(count_ % kLanes == 0 && block.z == 1, "a block of whole warps");
    while (threads_.size() < count_) add_thread();
    for (unsigned i = 0; i < count_; ++i) threads_[i]->index = {i % block.x, i / block.x, 0};
    order_ = random_.next();
    memory = std::vector<std::byte>(shared_bytes);
    const std::size_t blocks = std::size_t{grid.x} * grid.y * grid.z;
    for (std::size_t turn = 0; turn < blocks; ++turn) {
      const std::size_t number = in_order(turn, blocks, 0);
      blockIdx = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y),
                  unsigned(number / grid.x / grid.y)};
      run_block();
    }
  }

  Thread* running = nullptr;
  std::vector<std::byte> memory;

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
            require(thread->copies.empty(), "a thread to wait for its copies");
            thread->pause(State::Done);
          }
        });
  }

  void run_block() {
    if (!memory.empty()) std::memset(memory.data(), 0xff, memory.size());
    for (unsigned i = 0; i < count_; ++i) threads_[i]->state = State::Ready;
    for (bool goes_on = true; goes_on;) {
      for (std::size_t turn = 0; turn < count_ / kLanes; ++turn)
        run_warp(in_order(turn, count_ / kLanes, 1));
      goes_on = false;
      for (unsigned i = 0; i < count_; ++i) {
        if (threads_[i]->state != State::AtBlock) continue;
        threads_[i]->state = State::Ready;
        goes_on = true;
      }
    }
  }

  void run_warp(std::size_t warp) {
    const auto* lanes = &threads_[warp * kLanes];
    while (true) {
      int meeting = 0;
      LaneData data;
      for (std::size_t turn = 0; turn < kLanes; ++turn) {
        const std::size_t lane = in_order(turn, kLanes, 2);
        running = lanes[lane].get();
        threadIdx = running->index;
        if (running->state == State::Ready) running->stack = std::move(running->stack).resume();
        if (running->state != State::AtWarp) continue;
        running->state = State::Ready;
        data[lane] = running->own;
        ++meeting;
      }
      if (meeting == 0) return;
      const auto agrees = [&](const auto& lane) { return lane->action == running->action; };
      require(meeting == kLanes && std::all_of(lanes, lanes + kLanes, agrees),
              "all lanes of a warp to reach the same collective instruction");
      running->action(data);
    }
  }

  std::vector<std::unique_ptr<Thread>> threads_;
  unsigned count_ = 0;
  const FunctionRef<void()>* kernel_ = nullptr;
  Random random_{1};
  std::uint64_t order_ = 0;
};

// Its threads never end, so neither does it.
Multiprocessor* const kProcessor = new Multiprocessor;

}  // namespace

void run_grid(uint3 grid, uint3 block, std::size_t shared_bytes, FunctionRef<void()> kernel) {
  kProcessor->run_grid(grid, block, shared_bytes, kernel);
}

std::span<std::byte> block_memory() { return kProcessor->memory; }

void meet_warp(void* own, void (*action)(const LaneData&)) {
  Thread& thread = *kProcessor->running;
  thread.own = own;
  thread.action = action;
  thread.pause(State::AtWarp);
}

void defer_copy(void* to, const void* from) {
  // It may land at any time from now on.
  std::memset(to, 0xff, kCopyBytes);
  kProcessor->running->copies.emplace_back(to, from);
}

void land_copies() {
  for (const auto& [to, from] : kProcessor->running->copies) {
    from != nullptr ? std::memcpy(to, from, kCopyBytes) : std::memset(to, 0, kCopyBytes);
  }
  kProcessor->running->copies.clear();
}

}  // namespace graft::emulation

// NOLINTNEXTLINE(bugprone-reserved-identifier)
void __syncthreads() {
  graft::emulation::kProcessor->running->pause(graft::emulation::State::AtBlock);
}
