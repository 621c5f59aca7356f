#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "generate/scheduler.h"
#include "graft/reporter.h"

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

  struct WeightsGuard {
    /// Throws if the weights are no longer those that were loaded.
    std::function<void()> check;
    /// Called once it has, on the loop's thread. Every sequence fails from then on.
    std::function<void()> on_change;
  };

  /// All but `limits` must outlive it.
  InferenceLoop(const ModelSpec& spec, const Weights& weights, Backend& backend,
                const SchedulerLimits& limits, WeightsGuard guard, Reporter& reporter);
  InferenceLoop(const InferenceLoop&) = delete;
  InferenceLoop& operator=(const InferenceLoop&) = delete;
  ~InferenceLoop();

  /// If a step fails, every owner is let go of before its end.
  void submit(std::vector<SequenceRequest> requests);
  Status status() const;
  /// Throws what the guard has thrown, if it has.
  void check_weights_held() const;

 private:
  void run();
  void check_weights();
  void step(std::vector<SequenceRequest> arrived);

  const ModelSpec& spec_;
  Backend& backend_;
  const SchedulerLimits limits_;
  const WeightsGuard guard_;
  Reporter& reporter_;
  Decoder decoder_;
  std::optional<Scheduler> scheduler_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<SequenceRequest> arrived_;
  Status status_;
  /// Only the loop's thread sets it.
  std::exception_ptr weights_error_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace graft::server
