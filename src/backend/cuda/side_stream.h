#pragma once

#include <array>
#include <mutex>

#include "backend/cuda/queue.h"

namespace graft::cuda {

/// A CUDA stream for copies or collectives, which run beside the operations. Any thread may use it.
class SideStream {
 public:
  /// From 1 on. 0 is work that has ended.
  using Ticket = std::uint64_t;

  explicit SideStream(std::shared_ptr<Queue> queue);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream();

  /// Has `call` put work on the stream, which begins when the operations so far have run.
  Ticket start(FunctionRef<void(CUstream)> call);

  void hold_operations_for(Ticket ticket);
  void wait(Ticket ticket);
  void finish() noexcept;

 private:
  /// An old ticket shares its event with later work, which ends later still.
  CUevent event_of(Ticket ticket) const { return events_[ticket % events_.size()].get(); }

  std::shared_ptr<Queue> queue_;
  std::mutex mutex_;
  Owned<CUstream> stream_;
  std::array<Owned<CUevent>, 256> events_;
  Ticket last_ = 0;
};

}  // namespace graft::cuda
