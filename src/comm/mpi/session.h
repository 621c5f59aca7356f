#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <thread>

#include "base/function_ref.h"
#include "comm/launch.h"

namespace graft::mpi {

/// What one transfer needs until it ends.
struct Requests {
  std::vector<MPI_Request> handles;
  /// MPI reads a collective's counts for as long as it runs.
  std::list<std::vector<int>> counts;
  Index received_bytes = 0;

  MPI_Request* add() { return &handles.emplace_back(); }
};

/// MPI, from its start to its end. Open MPI moves no data outside its own calls, so a thread polls
/// it while the program computes. That thread also trades heartbeats with the neighbouring ranks,
/// which tells a rank that is frozen from one that is slow.
class Session final : public Launch {
 public:
  explicit Session(double timeout);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() override;

  RankGroup world() override { return {rank_, size_, world_.get()}; }
  TransferTotals totals() const override { return totals_; }
  void set_timeout(double seconds) override { timeout_ = seconds; }
  void drop_transfers() override;
  [[noreturn]] void abort(std::string_view message) override;

  /// Has `post` make the calls that start a transfer.
  Ticket start(FunctionRef<void(Requests&)> post);
  void wait(Ticket ticket);

  /// For calls that return only when all of `comm` have made them. It waits for those first, since
  /// no heartbeat leaves meanwhile.
  void run_blocking(MPI_Comm comm, FunctionRef<void()> calls);
  void free(MPI_Comm comm);

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    Ticket ticket = 0;
    Requests requests;
  };

  void watch(bool polls);
  void poll();
  bool trade_heartbeats();
  int watched_rank() const { return (rank_ + size_ - 1) % size_; }

  int rank_ = 0;
  int size_ = 1;
  /// Held for every call of MPI.
  std::timed_mutex mutex_;
  std::list<Pending> pending_;
  Ticket last_ticket_ = 0;
  bool dropped_ = false;
  TransferTotals totals_;
  std::unique_ptr<Communicator> world_;
  MPI_Comm heartbeats_ = MPI_COMM_NULL;
  std::string watched_host_;
  std::atomic<double> timeout_;
  std::atomic<bool> closing_ = false;
  std::thread watcher_;
};

/// It frees `comm`, unless that is MPI's own.
std::unique_ptr<Communicator> make_communicator(Session& session, MPI_Comm comm);

}  // namespace graft::mpi
