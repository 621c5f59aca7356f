#include "backend/cuda/side_stream.h"

namespace graft::cuda {

SideStream::SideStream(std::shared_ptr<Queue> queue) : queue_(std::move(queue)) {
  queue_->context().enter();
  stream_ = make_residual();
  for (Owned<CUevent>& event : events_) event = make_event();
}

SideStream::~SideStream() { queue_->context().enter(); }

SideStream::Ticket SideStream::start(FunctionRef<void(CUstream)> call) {
  const std::scoped_lock lock(mutex_);
  queue_->precede(stream_.get());
  call(stream_.get());
  check(driver().cuEventRecord(event_of(++last_), stream_.get()), "mark its work");
  return last_;
}

void SideStream::hold_operations_for(Ticket ticket) {
  if (ticket != 0) queue_->await(event_of(ticket));
}

void SideStream::wait(Ticket ticket) {
  if (ticket == 0) return;
  queue_->context().enter();
  check(driver().cuEventSynchronize(event_of(ticket)), "compute");
}

void SideStream::finish() noexcept {
  queue_->context().enter();
  driver().cuStreamSynchronize(stream_.get());
}

}  // namespace graft::cuda
