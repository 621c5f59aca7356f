#include "backend/cuda/memory.h"

namespace graft::cuda {

Memory::Memory(const std::shared_ptr<Queue>& queue)
    : queue_(queue),
      streams_{std::make_shared<SideStream>(queue), std::make_shared<SideStream>(queue)} {}

Buffer Memory::upload(std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  if (shared_.size() > 2 * live_at_last_sweep_) {
    std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
    live_at_last_sweep_ = shared_.size();
  }
  std::weak_ptr<std::byte>& known = shared_[{bytes.data(), bytes.size()}];
  if (Buffer copy = known.lock()) return copy;
  Buffer copy = queue_->allocate(std::ssize(bytes));
  wait(start_upload(bytes, copy.get()));
  known = copy;
  return copy;
}

Buffer Memory::allocate_pinned(Index bytes) {
  const Buffer memory = queue_->context().allocate_pinned(bytes);
  return {memory.get(), [memory, streams = streams_](std::byte* /*start*/) {
            for (const auto& stream : streams) stream->finish();
          }};
}

Transfers::Ticket Memory::start_upload(std::span<const std::byte> from, std::byte* to) {
  if (from.empty()) return 0;
  const auto copy = [&](CUstream stream) {
    check(driver().cuMemcpyHtoDAsync(device_address(to), from.data(), from.size(), stream), "copy");
  };
  return 2 * streams_[Up]->start(copy) + Up;
}

Transfers::Ticket Memory::start_download(const std::byte* from, std::span<std::byte> to) {
  if (to.empty()) return 0;
  const auto copy = [&](CUstream stream) {
    check(driver().cuMemcpyDtoHAsync(to.data(), device_address(from), to.size(), stream), "copy");
  };
  return 2 * streams_[Down]->start(copy) + Down;
}

void Memory::hold_operations_for(Ticket ticket) {
  streams_[ticket % 2]->hold_operations_for(ticket / 2);
}

void Memory::wait(Ticket ticket) { streams_[ticket % 2]->wait(ticket / 2); }

}  // namespace graft::cuda
