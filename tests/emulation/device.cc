#include "emulation/device.h"

#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>

#include "platform/arithmetic.h"

namespace graft::emulation {
namespace {

constexpr std::size_t kAddresses = std::size_t{1} << 37;
constexpr std::size_t kPage = 4096;
// As the driver's, and no better.
constexpr std::size_t kAlignment = 256;

using Ranges = std::map<std::uintptr_t, std::size_t>;

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

bool covers(const Ranges& ranges, std::uintptr_t start, std::size_t bytes) {
  const auto after = ranges.upper_bound(start);
  return after != ranges.begin() &&
         start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

struct Device {
  std::recursive_mutex mutex;
  std::vector<std::unique_ptr<CUstream_st>> streams;
  std::minstd_rand random{1};  // NOLINT(cert-msc51-cpp)

  /// No address is used twice.
  std::byte* base = static_cast<std::byte*>(
      ::mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::size_t end = 0;
  std::size_t used = 0;
  Ranges allocations;
  Ranges pinned;
  Ranges mapped;

  bool holds(std::uintptr_t address) const { return address - number_of(base) < kAddresses; }

  /// Until `done`, or until nothing can run. Tells which.
  bool run(FunctionRef<bool()> done) {
    if (done()) return true;
    std::ranges::shuffle(streams, random);
    const auto advances = [](const auto& stream) {
      if (stream->queue.empty() || !stream->queue.front()()) return false;
      stream->queue.pop_front();
      return true;
    };
    ::mprotect(base, end, PROT_READ | PROT_WRITE);
    while (!done() && std::ranges::any_of(streams, advances)) {
    }
    ::mprotect(base, end, PROT_NONE);
    return done();
  }

  bool is_idle() const {
    return std::ranges::all_of(streams, [](const auto& stream) { return stream->queue.empty(); });
  }
};

// A thread may use it until the process is gone.
Device& device() {
  static auto* const kDevice = new Device;
  return *kDevice;
}

}  // namespace

void die(std::string_view expected) {
  std::fprintf(stderr, "the emulated GPU expected %.*s\n", static_cast<int>(expected.size()),
               expected.data());
  std::abort();
}

long setting(const char* name, long otherwise) {
  const char* value = std::getenv((std::string("GRAFT_EMULATED_") + name).c_str());
  return value != nullptr ? std::atol(value) : otherwise;
}

void trace(std::string_view what, std::string_view detail) {
  static const char* const kPath = std::getenv("GRAFT_EMULATED_TRACE");
  if (kPath == nullptr) return;
  static const int kFile = ::open(kPath, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  const std::string line =
      std::string(what).append(detail.empty() ? "" : " ").append(detail) + "\n";
  require(::write(kFile, line.data(), line.size()) > 0, "to write its trace");
}

int& current_gpu() {
  thread_local int number = -1;
  return number;
}

void with_lock(FunctionRef<void()> action) {
  const std::scoped_lock lock(device().mutex);
  action();
}

CUstream_st* open_stream() {
  const std::scoped_lock lock(device().mutex);
  return device().streams.emplace_back(std::make_unique<CUstream_st>()).get();
}

void enqueue(CUstream_st* stream, Work work) {
  require(stream != nullptr && current_gpu() >= 0, "a stream of the caller's own, and a context");
  const std::scoped_lock lock(device().mutex);
  if (stream->captured) {
    stream->captured->push_back(std::move(work));
  } else {
    stream->queue.push_back(std::move(work));
  }
}

void run_until(FunctionRef<bool()> done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  for (std::unique_lock lock(device().mutex); !device().run(done); lock.lock()) {
    lock.unlock();
    require(std::chrono::steady_clock::now() < deadline, "its streams not to wait for ever");
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  }
}

void finish_all() {
  run_until([] { return device().is_idle(); });
}

void run_in_background() {
  static std::once_flag started;
  std::call_once(started, [] {
    std::thread([] {
      while (true) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
        with_lock([] { device().run([] { return device().is_idle(); }); });
      }
    }).detach();
  });
}

std::size_t total_memory() { return setting("MEMORY", 2'000'000'000); }

std::size_t free_memory() {
  const std::scoped_lock lock(device().mutex);
  return total_memory() - device().used;
}

std::byte* allocate(std::size_t bytes, CUstream_st* stream) {
  Device& gpu = device();
  const std::scoped_lock lock(gpu.mutex);
  if (bytes > free_memory()) return nullptr;
  const std::size_t room = round_up(static_cast<std::int64_t>(bytes + 2 * kAlignment), kPage);
  std::byte* pages = gpu.base + std::exchange(gpu.end, gpu.end + room);
  require(gpu.end <= kAddresses, "addresses for all allocations");
  std::byte* memory = pages + kAlignment;
  gpu.used += bytes;
  gpu.allocations[number_of(memory)] = bytes;
  ASAN_POISON_MEMORY_REGION(pages, kAlignment);
  ASAN_POISON_MEMORY_REGION(memory + bytes, room - kAlignment - bytes);
  // Its start is enough to show that it is not zero, and the rest stays out of the host's memory.
  const auto spoil = [=] {
    std::memset(memory, 0xff, std::min<std::size_t>(bytes, 1 << 20));
    return true;
  };
  if (stream != nullptr) enqueue(stream, spoil);
  return memory;
}

void release(std::byte* memory, CUstream_st* stream) {
  const std::scoped_lock lock(device().mutex);
  const auto found = device().allocations.find(number_of(memory));
  require(found != device().allocations.end(), "to free what it allocated");
  const std::size_t bytes = found->second;
  device().used -= bytes;
  const auto forget = [=] {
    device().allocations.erase(number_of(memory));
    ::madvise(memory - kAlignment, bytes + kAlignment, MADV_DONTNEED);
    ASAN_POISON_MEMORY_REGION(memory, bytes);
    return true;
  };
  if (stream != nullptr) return enqueue(stream, forget);
  forget();
}

void add_host_memory(const void* start, std::size_t bytes, HostKind kind) {
  const std::scoped_lock lock(device().mutex);
  (kind == HostKind::Pinned ? device().pinned : device().mapped)[number_of(start)] = bytes;
}

void remove_host_memory(const void* start) {
  const std::scoped_lock lock(device().mutex);
  require(device().pinned.erase(number_of(start)) + device().mapped.erase(number_of(start)) == 1,
          "to let go of host memory that it has");
}

bool is_pinned(const void* start, std::size_t bytes) {
  const std::scoped_lock lock(device().mutex);
  return covers(device().pinned, number_of(start), bytes);
}

void require_on_device(const void* start, std::size_t bytes) {
  const std::scoped_lock lock(device().mutex);
  require(bytes == 0 || covers(device().allocations, number_of(start), bytes) ||
              covers(device().mapped, number_of(start), bytes),
          "bytes that lie within one of its allocations");
}

void require_device_address(const void* address) {
  const std::scoped_lock lock(device().mutex);
  require(address == nullptr || device().holds(number_of(address)) ||
              covers(device().mapped, number_of(address), 0),
          "no address of the host's memory");
}

}  // namespace graft::emulation
