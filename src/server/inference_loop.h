#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "graft/reporter.h"
#include "infer/scheduler.h"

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

  /// All but `limits` must outlive it.
  InferenceLoop(const ModelSpec& spec, const Weights& weights, Backend& backend,
                const SchedulerLimits& limits, Reporter& reporter);
  InferenceLoop(const InferenceLoop&) = delete;
  InferenceLoop& operator=(const InferenceLoop&) = delete;
  ~InferenceLoop();

  /// If a step fails, every owner is let go of before its end.
  void submit(std::vector<SequenceRequest> requests);
  Status status() const;

 private:
  void run();
  void step(std::vector<SequenceRequest> arrived);

  const ModelSpec& spec_;
  Backend& backend_;
  const SchedulerLimits limits_;
  Reporter& reporter_;
  Decoder decoder_;
  std::optional<Scheduler> scheduler_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<SequenceRequest> arrived_;
  Status status_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace graft::server
