#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/json_fwd.h"
#include "graft/objective.h"
#include "graft/reporter.h"

namespace graft::python {

/// Between one call into the engine and the Python thread that waits for it. The engine never calls
/// Python, so it never needs the GIL.
class Channel {
 public:
  /// An event is a JSON array that begins with its kind.
  void post(const Json& event);
  void finish();
  /// The events so far, after waiting that long at most for one, or for `finish`.
  std::vector<std::string> take(double seconds);

  /// A loss and its gradient, from Python.
  using Loss = std::pair<double, RowValues>;
  /// Posts a "loss" event with `index`, and waits for the answer. Throws Interrupted if stopped.
  Loss ask_loss(std::size_t index, const RowValues& logprobs);
  RowValues asked_logprobs();
  void answer_loss(double loss, RowValues gradient);

  void stop();
  bool stopped() const { return stopped_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> events_;
  RowValues logprobs_;
  std::optional<Loss> loss_;
  bool finished_ = false;
  std::atomic<bool> stopped_ = false;
};

/// Ends a call whose channel was stopped. It is no std::exception, so that nothing takes it for a
/// failure.
struct Interrupted {};

/// The reporter of an object that outlives its calls. It speaks to the channel of the present one.
class Relay final : public Reporter {
 public:
  /// What a report of progress does once the channel is stopped.
  enum class OnStop : std::uint8_t { Throw, GoOn };

  class Call {
   public:
    Call(Relay& relay, Channel& channel, OnStop on_stop);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    Relay& relay_;
  };

  void notice(std::string_view message) override;
  void warning(std::string_view message) override;
  void progress(std::string_view task, double done, double total, std::string_view detail) override;

 private:
  void post(const Json& event);

  std::mutex mutex_;
  Channel* channel_ = nullptr;
  /// The calling thread, if it may be interrupted.
  std::thread::id throws_on_;
};

}  // namespace graft::python
