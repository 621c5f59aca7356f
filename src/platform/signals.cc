#include "platform/signals.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <string_view>
#include <utility>
#include <vector>

#include "platform/process.h"

namespace graft {
namespace {

[[noreturn]] void exit_now(std::string_view message, int status) {
  write_to(kStandardError, message);
  ::_exit(status);
}

[[noreturn]] void stop_now(int /*signal*/) { exit_now("\nStopped.\n", kStoppedStatus); }

[[noreturn]] void report_lost_mapping(int /*signal*/) {
  exit_now("\nerror: a file in use was cut short, or its disk failed\n", 1);
}

}  // namespace

std::vector<int> stop_signals() {
  struct sigaction hang_up {};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  const bool under_nohup = hang_up.sa_handler == SIG_IGN;
  return under_nohup ? std::vector{SIGINT, SIGTERM} : std::vector{SIGINT, SIGTERM, SIGHUP};
}

void set_up_signals() {
  for (const int signal : stop_signals()) std::signal(signal, stop_now);
  std::signal(SIGBUS, report_lost_mapping);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

SignalWatcher::SignalWatcher(std::function<void()> on_deferred_stop)
    : on_deferred_stop_(std::move(on_deferred_stop)) {
  ::sigemptyset(&signals_);
  for (const int signal : stop_signals()) ::sigaddset(&signals_, signal);
  ::sigaddset(&signals_, SIGUSR1);
  ::sigaddset(&signals_, SIGUSR2);
  ::pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  thread_ = std::thread([this] { watch(); });
}

SignalWatcher::~SignalWatcher() {
  closing_ = true;
  ::pthread_kill(thread_.native_handle(), SIGUSR1);
  thread_.join();
}

void SignalWatcher::watch() {
  std::chrono::steady_clock::time_point first_stop;
  for (int signal = 0; ::sigwait(&signals_, &signal) == 0 && !closing_;) {
    const auto now = std::chrono::steady_clock::now();
    if (signal == SIGUSR1) {
      save_requested_ = true;
    } else if (deferring_ && !stop_requested()) {
      first_stop = now;
      stop_signal_ = signal;
      on_deferred_stop_();
    } else if (!deferring_ || (signal != SIGHUP && now - first_stop > kSignalEcho)) {
      stop_now(signal);
    }
  }
}

}  // namespace graft
