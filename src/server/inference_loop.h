#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "generate/scheduler.h"
#include "graft/reporter.h"
#include "runtime/model_runtime.h"

namespace graft::server {

/// The thread that runs the model. Any thread may hand it sequences.
class InferenceLoop {
 public:
  struct Status {
    Index running = 0;
    Index waiting = 0;
    Index held_pages = 0;
    Index pages = 0;
    Index steps = 0;
    double busy_seconds = 0;
    Scheduler::Totals totals;
  };

  /// `runtime` must outlive it. `on_change` is called on the loop's thread once a file of the model
  /// has changed, and every sequence fails from then on.
  InferenceLoop(ModelRuntime& runtime, const SchedulerLimits& limits,
                std::function<void()> on_change, Reporter& reporter);

  /// If a step fails, every owner is let go of before its end.
  void submit(std::vector<SequenceRequest> requests);
  Status status() const;
  /// Throws if that has happened.
  void check_weights_held() const;

 private:
  void run(const std::stop_token& stop);
  Scheduler& scheduler();
  void check_weights();
  void step(std::vector<SequenceRequest> arrived);

  ModelRuntime& runtime_;
  const SchedulerLimits limits_;
  const std::function<void()> on_change_;
  Reporter& reporter_;

  std::optional<Scheduler> scheduler_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<SequenceRequest> arrived_;
  Status status_;
  /// Only the loop's thread sets it.
  std::exception_ptr weights_error_;
  std::jthread thread_;
};

}  // namespace graft::server
