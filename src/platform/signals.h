#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <functional>
#include <thread>
#include <vector>

namespace graft {

inline constexpr int kStoppedStatus = 130;
/// `timeout` signals its child and then its whole group: one request that arrives twice.
inline constexpr std::chrono::milliseconds kSignalEcho{100};

/// SIGINT, SIGTERM and SIGHUP end the process with kStoppedStatus. A closed pipe and a file size
/// limit become errors of the write that meets them.
void set_up_signals();

/// Those three, but for SIGHUP under nohup.
std::vector<int> stop_signals();

/// Lets a command put off a stop until its work is in order. SIGUSR2 is a stop too, since mpirun
/// passes that on, where it answers SIGTERM by killing its ranks. Make it before any other thread,
/// as those inherit its signal mask; the signals stay blocked for the rest of the process.
class SignalWatcher {
 public:
  /// `on_deferred_stop` is called on the watcher's own thread.
  explicit SignalWatcher(std::function<void()> on_deferred_stop = [] {});
  SignalWatcher(const SignalWatcher&) = delete;
  SignalWatcher& operator=(const SignalWatcher&) = delete;
  ~SignalWatcher();

  /// From now on the first stop signal is only noted. A second still ends the process at once.
  void defer_stops() { deferring_ = true; }

  bool stop_requested() const { return stop_signal_ != 0; }

  /// Stops are immediate again. Gives the signal that was put off, or 0.
  int end_deferral() {
    deferring_ = false;
    return stop_signal_.exchange(0);
  }

  /// Whether SIGUSR1 has come since the last call.
  bool take_save_request() { return save_requested_.exchange(false); }

 private:
  void watch();

  std::function<void()> on_deferred_stop_;
  sigset_t signals_{};
  std::atomic<bool> deferring_ = false;
  std::atomic<int> stop_signal_ = 0;
  std::atomic<bool> save_requested_ = false;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace graft
