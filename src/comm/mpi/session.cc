#include "comm/mpi/session.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "platform/error.h"

namespace graft {
namespace mpi {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollInterval = 1ms;
constexpr auto kBeatInterval = 250ms;

bool has_ended(Requests& requests) {
  int ended = 0;
  MPI_Testall(static_cast<int>(requests.handles.size()), requests.handles.data(), &ended,
              MPI_STATUSES_IGNORE);
  return ended != 0;
}

// Only to measure what polling gains.
bool polling_is_on() {
  const char* setting = std::getenv("GRAFT_MPI_POLL");
  return setting == nullptr || std::string_view(setting) != "0";
}

// Ends the process unless it is destroyed in time. No heartbeat can travel before MPI has started.
class StartDeadline {
 public:
  explicit StartDeadline(double seconds)
      : watcher_([seconds, met = met_.get_future()] {
          for (int waited = 0; met.wait_for(1s) == std::future_status::timeout;) {
            if (++waited < seconds) continue;
            fmt::print(stderr, "error: the ranks did not all start in {:g} s, five times {}\n",
                       seconds, option("rank-timeout"));
            std::_Exit(1);
          }
        }) {}
  StartDeadline(const StartDeadline&) = delete;
  StartDeadline& operator=(const StartDeadline&) = delete;
  ~StartDeadline() { met_.set_value(); }

 private:
  std::promise<void> met_;
  std::jthread watcher_;
};

}  // namespace

Session::Session(double timeout) : timeout_(timeout) {
  const StartDeadline deadline(5 * timeout);
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) fail_input("MPI has been started before; join a job once, and copy it");
  int threads = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads);
  if (threads < MPI_THREAD_SERIALIZED) fail("this MPI library cannot be called from two threads");
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  MPI_Comm_dup(MPI_COMM_WORLD, &heartbeats_);
  world_ = make_communicator(*this, MPI_COMM_WORLD);

  std::array<char, MPI_MAX_PROCESSOR_NAME> host{};
  int length = 0;
  MPI_Get_processor_name(host.data(), &length);
  watched_host_ = gather_texts(world(), host.data())[watched_rank()];
  if (size_ > 1) watcher_ = std::thread([this, polls = polling_is_on()] { watch(polls); });
}

Session::~Session() {
  run_blocking(MPI_COMM_WORLD, [this] { closing_ = true; });
  if (watcher_.joinable()) watcher_.join();
  MPI_Finalize();
}

Ticket Session::start(FunctionRef<void(Requests&)> post) {
  const std::scoped_lock lock(mutex_);
  ensure(!dropped_, "no transfer after a rank's failure");
  Pending& transfer = pending_.emplace_back(Pending{++last_ticket_});
  post(transfer.requests);
  totals_.received_bytes += transfer.requests.received_bytes;
  return transfer.ticket;
}

void Session::wait(Ticket ticket) {
  // Ranks may share cores, and a pipeline's stage may wait for minutes.
  constexpr auto kPatience = 2ms;
  const Clock::time_point start = Clock::now();
  while (true) {
    {
      const std::scoped_lock lock(mutex_);
      const auto transfer = std::ranges::find(pending_, ticket, &Pending::ticket);
      if (transfer == pending_.end()) break;
      if (has_ended(transfer->requests)) {
        pending_.erase(transfer);
        break;
      }
    }
    if (Clock::now() - start < kPatience) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(20us);
    }
  }
  totals_.wait_seconds += std::chrono::duration<double>(Clock::now() - start).count();
}

void Session::run_blocking(MPI_Comm comm, FunctionRef<void()> calls) {
  wait(start([comm](Requests& requests) { MPI_Ibarrier(comm, requests.add()); }));
  const std::scoped_lock lock(mutex_);
  calls();
}

void Session::free(MPI_Comm comm) {
  const std::scoped_lock lock(mutex_);
  if (!dropped_) MPI_Comm_free(&comm);
}

void Session::drop_transfers() {
  const std::scoped_lock lock(mutex_);
  dropped_ = true;
}

void Session::abort(std::string_view message) {
  fmt::print(stderr, "error: {}\n", message);
  // The launcher also ends a job whose rank just exits, unless it is srun.
  if (mutex_.try_lock_for(1s)) MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}

// One call drives all transfers, a step each.
void Session::poll() {
  constexpr int kSteps = 8;
  for (int step = 0; step < kSteps && !pending_.empty();) {
    if (has_ended(pending_.front().requests)) {
      pending_.pop_front();
    } else {
      ++step;
    }
  }
}

bool Session::trade_heartbeats() {
  MPI_Request beat = MPI_REQUEST_NULL;
  MPI_Isend(nullptr, 0, MPI_BYTE, (rank_ + 1) % size_, 0, heartbeats_, &beat);
  MPI_Request_free(&beat);
  bool heard = false;
  for (int waiting = 1; waiting != 0; heard = heard || waiting != 0) {
    MPI_Iprobe(watched_rank(), 0, heartbeats_, &waiting, MPI_STATUS_IGNORE);
    if (waiting != 0) {
      MPI_Recv(nullptr, 0, MPI_BYTE, watched_rank(), 0, heartbeats_, MPI_STATUS_IGNORE);
    }
  }
  return heard;
}

void Session::watch(bool polls) {
  // Counted in beats, so that the time for which a whole job is suspended does not count.
  std::chrono::duration<double> silence{};
  Clock::time_point next_beat = Clock::now();
  while (!closing_) {
    std::this_thread::sleep_for(kPollInterval);
    const bool beats = Clock::now() >= next_beat;
    if (beats) {
      next_beat = Clock::now() + kBeatInterval;
      silence += kBeatInterval;
    }
    std::unique_lock lock(mutex_, std::defer_lock);
    if (beats ? lock.try_lock_for(kBeatInterval) : lock.try_lock()) {
      if (dropped_ || closing_) return;
      if (polls) poll();
      if (beats && trade_heartbeats()) silence = {};
      lock.unlock();
    }
    if (silence.count() > timeout_) {
      abort(format_message(
          "rank {} on {} has been silent for {:g} s (@rank-timeout), so the job ends; "
          "@resume goes on from the last checkpoint",
          watched_rank(), watched_host_, timeout_.load()));
    }
  }
}

}  // namespace mpi

std::unique_ptr<Launch> start_mpi(double timeout) {
  return std::make_unique<mpi::Session>(timeout);
}

}  // namespace graft
