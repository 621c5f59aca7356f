#include "server/inference_loop.h"

namespace graft::server {

InferenceLoop::InferenceLoop(ModelRuntime& runtime, const SchedulerLimits& limits,
                             std::function<void()> on_change, Reporter& reporter)
    : runtime_(runtime),
      limits_(limits),
      on_change_(std::move(on_change)),
      reporter_(reporter),
      status_{.pages = scheduler().limits().pages},
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Scheduler& InferenceLoop::scheduler() {
  if (scheduler_) return *scheduler_;
  return scheduler_.emplace(runtime_.model().spec(), runtime_.decoder(), runtime_.backend(),
                            limits_);
}

void InferenceLoop::submit(std::vector<SequenceRequest> requests) {
  const std::scoped_lock lock(mutex_);
  std::ranges::move(requests, std::back_inserter(arrived_));
  changed_.notify_one();
}

InferenceLoop::Status InferenceLoop::status() const {
  const std::scoped_lock lock(mutex_);
  Status status = status_;
  status.waiting += std::ssize(arrived_);
  return status;
}

void InferenceLoop::check_weights_held() const {
  const std::scoped_lock lock(mutex_);
  if (weights_error_) std::rethrow_exception(weights_error_);
}

void InferenceLoop::check_weights() {
  if (weights_error_) std::rethrow_exception(weights_error_);
  try {
    runtime_.model().check_unchanged();
  } catch (const std::exception&) {
    {
      const std::scoped_lock lock(mutex_);
      weights_error_ = std::current_exception();
    }
    on_change_();
    throw;
  }
}

void InferenceLoop::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto has_work = [this] {
    return !arrived_.empty() || status_.running + status_.waiting > 0;
  };
  while (changed_.wait(lock, stop, has_work) && !stop.stop_requested()) {
    std::vector<SequenceRequest> arrived = std::exchange(arrived_, {});
    status_.waiting += std::ssize(arrived);
    lock.unlock();
    const auto start = std::chrono::steady_clock::now();
    step(std::move(arrived));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    lock.lock();
    ++status_.steps;
    status_.busy_seconds += taken.count();
    status_.running = scheduler_ ? scheduler_->running() : 0;
    status_.waiting = scheduler_ ? scheduler_->waiting() : 0;
    status_.held_pages = scheduler_ ? scheduler_->held_pages() : 0;
    if (scheduler_) status_.totals = scheduler_->totals();
  }
}

void InferenceLoop::step(std::vector<SequenceRequest> arrived) {
  try {
    // Before a step too, since reading a file that was cut short would kill the process.
    check_weights();
    for (SequenceRequest& request : arrived) scheduler().add(std::move(request));
    scheduler().step([this] { check_weights(); });
  } catch (const std::exception& error) {
    reporter_.warning(
        fmt::format("a step failed, and with it the requests under way: {}", error.what()));
    scheduler_.reset();
  }
}

}  // namespace graft::server
