#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/libraries.h"
#include "backend/cuda/side_stream.h"
#include "comm/gpu_links.h"
#include "platform/error.h"

namespace graft {
namespace {

// clang-format off
#define GRAFT_NCCL_FUNCTIONS(X) \
  X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRank) \
  X(ncclCommDestroy) X(ncclCommAbort) X(ncclCommGetAsyncError) X(ncclGroupStart) X(ncclGroupEnd) \
  X(ncclSend) X(ncclRecv) X(ncclBroadcast) X(ncclAllGather) X(ncclAllReduce)
// clang-format on

struct Nccl {
  GRAFT_NCCL_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

const Nccl& nccl() {
  static const Nccl kLoaded = [] {
    const SharedLibrary library = cuda::load_nccl();
    Nccl functions;
    GRAFT_NCCL_FUNCTIONS(GRAFT_BIND_FUNCTION)
    return functions;
  }();
  return kLoaded;
}

void check_nccl(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fail("NCCL failed: {}. {} NCCL_DEBUG=WARN tells more", nccl().ncclGetErrorString(result),
       nccl().ncclGetLastError(nullptr));
}

/// Ends the process if NCCL reports a broken link. Its kernels would wait for ever, and so would
/// the host, while MPI's heartbeats told the other ranks that all is well.
std::jthread watch(ncclComm_t comm) {
  return std::jthread([comm](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    while (!never.wait_for(lock, stop, std::chrono::seconds(1),
                           [&] { return stop.stop_requested(); })) {
      ncclResult_t state = ncclSuccess;
      nccl().ncclCommGetAsyncError(comm, &state);
      if (state == ncclSuccess || state == ncclInProgress) continue;
      fmt::print(stderr, "error: a transfer between GPUs failed: {}. Go on with {}\n",
                 nccl().ncclGetErrorString(state), option("resume"));
      std::_Exit(1);
    }
  });
}

/// Its transfers run on one CUDA stream, one after the other.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const RankGroup& group, Backend& backend, Pattern pattern, Index& received_bytes)
      : group_(group),
        backend_(backend),
        received_bytes_(received_bytes),
        stream_(cuda::queue_of(backend)) {
    ncclUniqueId id{};
    if (group.rank == 0) check_nccl(nccl().ncclGetUniqueId(&id));
    check_nccl(
        nccl().ncclCommInitRank(&comm_, group.size, gather_values(group, id).front(), group.rank));
    watcher_ = watch(comm_);
    if (pattern == Pattern::Neighbours) greet_neighbours();
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  // After a failure, transfers may be waiting for a rank that will never come.
  ~NcclCommunicator() override {
    const bool failed = std::uncaught_exceptions() > 0;
    if (!failed) stream_.finish();
    watcher_ = {};
    failed ? nccl().ncclCommAbort(comm_) : nccl().ncclCommDestroy(comm_);
  }

  std::unique_ptr<Communicator> split(int color) override {
    const std::vector<int> colors = gather_values(group_, color);
    std::unique_ptr<Communicator> host = group_.comm->split(color);
    const RankGroup part{
        static_cast<int>(std::count(colors.begin(), colors.begin() + group_.rank, color)),
        static_cast<int>(std::ranges::count(colors, color)), host.get()};
    auto result = std::make_unique<NcclCommunicator>(part, backend_, Pattern::All, received_bytes_);
    result->own_host_ = std::move(host);
    return result;
  }

  Ticket all_gather(const std::byte* own, std::byte* whole,
                    std::span<const Range> ranges) override {
    bool is_even = true;
    for (int rank = 0; rank < group_.size; ++rank) {
      is_even &= ranges[rank].count == ranges[0].count &&
                 ranges[rank].first == ranges[0].first + rank * ranges[0].count;
      if (rank != group_.rank) received_bytes_ += ranges[rank].count;
    }
    return start([&](ncclComm_t comm, CUstream stream) {
      if (is_even && ranges[0].count > 0) {
        return check_nccl(nccl().ncclAllGather(own, whole + ranges[0].first, ranges[0].count,
                                               ncclUint8, comm, stream));
      }
      for (int rank = 0; rank < group_.size; ++rank) {
        std::byte* to = whole + ranges[rank].first;
        if (ranges[rank].count == 0) continue;
        check_nccl(nccl().ncclBroadcast(rank == group_.rank ? own : to, to, ranges[rank].count,
                                        ncclUint8, rank, comm, stream));
      }
    });
  }

  Ticket all_to_all(const std::byte* from, std::span<const Range> sent, std::byte* to,
                    std::span<const Range> received, Index unit) override {
    return start([&](ncclComm_t comm, CUstream stream) {
      for (int rank = 0; rank < group_.size; ++rank) {
        if (const Range part = sent[rank]; part.count > 0) {
          check_nccl(nccl().ncclSend(from + part.first * unit, part.count * unit, ncclUint8, rank,
                                     comm, stream));
        }
        if (const Range part = received[rank]; part.count > 0) {
          check_nccl(nccl().ncclRecv(to + part.first * unit, part.count * unit, ncclUint8, rank,
                                     comm, stream));
          if (rank != group_.rank) received_bytes_ += part.count * unit;
        }
      }
    });
  }

  Ticket all_reduce(std::span<float> values) override {
    if (values.empty()) return 0;
    received_bytes_ += all_reduce_bytes(std::ssize(std::as_bytes(values)), group_.size);
    return start([&](ncclComm_t comm, CUstream stream) {
      check_nccl(nccl().ncclAllReduce(values.data(), values.data(), values.size(), ncclFloat32,
                                      ncclSum, comm, stream));
    });
  }

  Ticket send(std::span<const std::byte> bytes, int to) override { return add({bytes, {}, to}); }

  Ticket receive(std::span<std::byte> bytes, int from) override {
    received_bytes_ += std::ssize(bytes);
    return add({{}, bytes, from});
  }

  void begin_exchange() override { is_exchanging_ = true; }

  void end_exchange() override {
    is_exchanging_ = false;
    if (messages_.empty()) return;
    start([&](ncclComm_t comm, CUstream stream) {
      for (const auto& [sent, received, peer] : messages_) {
        if (!sent.empty())
          check_nccl(nccl().ncclSend(sent.data(), sent.size(), ncclUint8, peer, comm, stream));
        if (received.empty()) continue;
        check_nccl(
            nccl().ncclRecv(received.data(), received.size(), ncclUint8, peer, comm, stream));
      }
    });
    messages_.clear();
  }

  void wait(Ticket ticket) override {
    ensure(ticket <= last_, "an exchange to end before it is waited for");
    stream_.hold_operations_for(ticket);
  }

 private:
  struct Message {
    std::span<const std::byte> sent;
    std::span<std::byte> received;
    int peer = 0;
  };

  /// What `post` starts goes on together.
  Ticket start(FunctionRef<void(ncclComm_t, CUstream)> post) {
    return last_ = stream_.start([&](CUstream stream) {
      check_nccl(nccl().ncclGroupStart());
      post(comm_, stream);
      check_nccl(nccl().ncclGroupEnd());
    });
  }

  Ticket add(const Message& message) {
    const Ticket ticket = last_ + 1;
    messages_.push_back(message);
    if (!is_exchanging_) end_exchange();
    return ticket;
  }

  // NCCL connects two ranks on their first transfer, and the host waits for the other meanwhile.
  void greet_neighbours() {
    const Buffer memory = backend_.allocate(3);
    begin_exchange();
    for (const int step : {-1, 1}) {
      if (!Range{0, group_.size}.contains(group_.rank + step)) continue;
      add({{memory.get() + 1, 1}, {memory.get() + 1 + step, 1}, group_.rank + step});
    }
    end_exchange();
    stream_.wait(last_);
  }

  RankGroup group_;
  Backend& backend_;
  Index& received_bytes_;
  std::unique_ptr<Communicator> own_host_;
  cuda::SideStream stream_;
  ncclComm_t comm_ = nullptr;
  std::jthread watcher_;
  Ticket last_ = 0;
  bool is_exchanging_ = false;
  std::vector<Message> messages_;
};

}  // namespace

void require_nccl() { nccl(); }

std::unique_ptr<Communicator> connect_gpus(const RankGroup& group, Backend& backend,
                                           Pattern pattern, Index& received_bytes) {
  return std::make_unique<NcclCommunicator>(group, backend, pattern, received_bytes);
}

}  // namespace graft
