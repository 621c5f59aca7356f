#include "backend/cuda/queue.h"

#include <cstring>
#include <limits>

#include "platform/error.h"

namespace graft::cuda {
namespace {

// Enough to share one copy of their tables, and few enough that the GPU starts soon.
constexpr int kCommandsAtOnce = 32;
// A forward pass of 60 layers with 512 quantised experts each takes about 20 MB.
constexpr Index kMaxTableBytes = 60 << 20;
constexpr auto kGemm = static_cast<KernelId>(0xff);

/// Its argument follows it.
struct Command {
  Grid grid;
  std::uint32_t kernel;
  std::uint32_t argument_bytes;
};

void start_kernel(const Context& context, KernelId id, const Grid& grid, void* argument,
                  CUstream stream) {
  const auto narrow = [](Index value) { return static_cast<unsigned>(value); };
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (context.overlaps_launches()) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {narrow(grid.cluster), 1, 1};
  }
  const CUlaunchConfig config{narrow(grid.blocks[0]),    narrow(grid.blocks[1]),
                              narrow(grid.blocks[2]),    narrow(grid.threads[0]),
                              narrow(grid.threads[1]),   1,
                              narrow(grid.shared_bytes), stream,
                              attributes.data(),         count};
  check(driver().cuLaunchKernelEx(&config, context.function(id), &argument, nullptr),
        "start a kernel");
}

}  // namespace

Queue::Queue(const Gpu& gpu)
    : context_(std::make_shared<Context>(gpu)),
      stream_(make_residual()),
      mark_(make_event()),
      blas_(*context_),
      tables_(*context_) {}

Queue::~Queue() {
  context_->enter();
  driver().cuStreamSynchronize(stream_.get());
}

void Queue::add_launch(KernelId id, const Grid& grid, std::span<const std::byte> argument) {
  constexpr Index kMaxOthers = 65535;
  const auto [x, y, z] = grid.blocks;
  if (x == 0 || y == 0 || z == 0) return;
  if (x > std::numeric_limits<int>::max() || y > kMaxOthers || z > kMaxOthers ||
      grid.shared_bytes > shared_limit(id)) {
    fail("an operation of this model is too large for one launch on a GPU; use @device=cpu");
  }
  const std::scoped_lock lock(mutex_);
  add(id, grid, argument);
}

bool Queue::multiply(const BlasGemm& gemm) {
  const std::scoped_lock lock(mutex_);
  context_->enter();
  if (!blas_.takes(gemm)) return false;
  add(kGemm, {}, plain_bytes(gemm));
  return true;
}

void Queue::add(KernelId id, const Grid& grid, std::span<const std::byte> argument) {
  const Command command{grid, static_cast<std::uint32_t>(id),
                        static_cast<std::uint32_t>(argument.size())};
  const auto header = plain_bytes(command);
  commands_.insert(commands_.end(), header.begin(), header.end());
  commands_.insert(commands_.end(), argument.begin(), argument.end());
  if (++command_count_ >= kCommandsAtOnce && !may_repeat_) flush();
}

void Queue::issue() {
  for (std::byte* next = commands_.data(); next != commands_.data() + commands_.size();) {
    Command command{};
    std::memcpy(&command, next, sizeof command);
    void* argument = next + sizeof command;
    next += sizeof command + command.argument_bytes;
    const auto id = static_cast<KernelId>(command.kernel);
    if (id == kGemm) {
      BlasGemm gemm;
      std::memcpy(&gemm, argument, sizeof gemm);
      blas_.run(gemm, stream_.get());
      continue;
    }
    start_kernel(*context_, id, command.grid, argument, stream_.get());
  }
}

void Queue::flush() {
  context_->enter();
  if (command_count_ == 0) return;
  const bool may_be_graph = std::exchange(may_repeat_, false);
  // Commands that failed are not tried again.
  const auto forget = [](Queue* queue) {
    queue->commands_.clear();
    queue->command_count_ = 0;
  };
  const std::unique_ptr<Queue, decltype(forget)> at_the_end(this, forget);
  tables_.send(stream_.get());
  if (!may_be_graph) return issue();
  graphs_.run(commands_, stream_.get(), [this] { issue(); });
}

void Queue::begin_operation() {
  if (tables_.bytes() > kMaxTableBytes) finish();
}

void Queue::finish() {
  append([](CUstream /*stream*/) {});
  check(driver().cuStreamSynchronize(stream_.get()), "compute");
  const std::scoped_lock lock(mutex_);
  tables_.clear();
}

void Queue::expect_repeat() {
  // So that the step's tables lie where they lay before. The last step has been read by now.
  finish();
  const std::scoped_lock lock(mutex_);
  may_repeat_ = true;
}

Buffer Queue::allocate(Index bytes) {
  bytes = std::max<Index>(bytes, 1);
  CUdeviceptr address = 0;
  append([&](CUstream stream) {
    context_->check_allocation(driver().cuMemAllocAsync(&address, bytes, stream), bytes);
    check(driver().cuMemsetD8Async(address, 0, bytes, stream), "clear memory");
  });
  return {as_pointer(address), [self = shared_from_this()](std::byte* memory) {
            try {
              self->append([&](CUstream stream) {
                driver().cuMemFreeAsync(device_address(memory), stream);
              });
            } catch (const Error&) {
              // The GPU has failed, and its next use will say so.
            }
          }};
}

void Queue::append(FunctionRef<void(CUstream)> call) {
  const std::scoped_lock lock(mutex_);
  flush();
  call(stream_.get());
}

void Queue::precede(CUstream other) {
  append([&](CUstream stream) {
    check(driver().cuEventRecord(mark_.get(), stream), "mark its work");
    check(driver().cuStreamWaitEvent(other, mark_.get(), 0), "order its work");
  });
}

void Queue::await(CUevent event) {
  append([&](CUstream stream) {
    check(driver().cuStreamWaitEvent(stream, event, 0), "order its work");
  });
}

}  // namespace graft::cuda
