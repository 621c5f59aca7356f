#include "platform/mappings.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>

#include "platform/error.h"
#include "platform/process.h"

namespace graft {
namespace {

std::uintptr_t address_of(const void* place) { return reinterpret_cast<std::uintptr_t>(place); }

// The signal's handler walks these without a lock, so they are reused and never freed.
struct Watch {
  std::atomic<std::uintptr_t> start = 0;
  std::atomic<std::size_t> size = 0;
  FileDescriptor file;
  timespec written{};
  std::string message;
  Watch* next = nullptr;
};

std::mutex watches_mutex;
std::atomic<Watch*> first_watch = nullptr;
struct sigaction earlier_bus_action;

Watch* watch_of(const void* place) {
  for (Watch* watch = first_watch; watch != nullptr; watch = watch->next) {
    if (address_of(place) - watch->start < watch->size) return watch;
  }
  return nullptr;
}

// It stays as it is while the caller holds the mapping.
const Watch* find_watch(std::span<const std::byte> bytes) {
  const std::lock_guard lock(watches_mutex);
  return watch_of(bytes.data());
}

Watch& free_watch() {
  for (Watch* watch = first_watch; watch != nullptr; watch = watch->next) {
    if (watch->size == 0) return *watch;
  }
  first_watch = new Watch{.next = first_watch};
  return *first_watch;
}

void report_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const Watch* watch = info->si_code > 0 ? watch_of(info->si_addr) : nullptr;
  if (watch == nullptr) {
    ::sigaction(signal, &earlier_bus_action, nullptr);
    ::raise(signal);
    return;
  }
  // Every thread that reads the file comes here.
  static std::atomic_flag reported;
  while (reported.test_and_set()) ::pause();
  for (const std::string_view text : {{"\nerror: "}, std::string_view(watch->message), {"\n"}}) {
    write_to(kStandardError, text);
  }
  ::_exit(1);
}

}  // namespace

void watch_mapping(std::span<const std::byte> bytes, FileDescriptor file, const Path& path) {
  struct stat status {};
  ::fstat(file.get(), &status);
  const std::lock_guard lock(watches_mutex);
  if (first_watch == nullptr) {
    struct sigaction action {};
    action.sa_sigaction = report_bus_error;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGBUS, &action, &earlier_bus_action);
  }
  Watch& watch = free_watch();
  watch.file = std::move(file);
  watch.written = status.st_mtim;
  watch.message = fmt::format(
      "{} was overwritten or cut short while in use, or its disk failed. To replace a file that "
      "is in use, write the new one beside it and rename that",
      path.string());
  watch.start = address_of(bytes.data());
  watch.size = bytes.size();
}

void forget_mapping(std::span<const std::byte> bytes) {
  const std::lock_guard lock(watches_mutex);
  if (Watch* watch = watch_of(bytes.data())) {
    watch->size = 0;
    watch->file = FileDescriptor();
  }
}

void check_unchanged(const MappedFile& file) {
  const Watch* watch = find_watch(file.bytes());
  if (watch == nullptr) return;
  struct stat status {};
  if (::fstat(watch->file.get(), &status) != 0 ||
      std::cmp_not_equal(status.st_size, file.bytes().size()) ||
      status.st_mtim.tv_sec != watch->written.tv_sec ||
      status.st_mtim.tv_nsec != watch->written.tv_nsec) {
    throw Error(watch->message);
  }
}

void release_mapped_pages(std::span<const std::byte> bytes) {
  if (find_watch(bytes) == nullptr) return;
  const std::size_t lead = address_of(bytes.data()) % ::sysconf(_SC_PAGESIZE);
  ::madvise(const_cast<std::byte*>(bytes.data()) - lead, lead + bytes.size(), MADV_DONTNEED);
}

}  // namespace graft
