#include <nccl.h>

#include <algorithm>
#include <optional>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/side_stream.h"
#include "base/error.h"
#include "comm/gpu_links.h"

namespace graft {
namespace {

// clang-format off
#define GRAFT_NCCL_FUNCTIONS(X) \
  X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRank) \
  X(ncclCommDestroy) X(ncclCommAbort) X(ncclGroupStart) X(ncclGroupEnd) \
  X(ncclSend) X(ncclRecv) X(ncclBroadcast) X(ncclAllGather) X(ncclAllReduce)
// clang-format on

struct Nccl {
  GRAFT_NCCL_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

const Nccl& nccl() {
  static const Nccl kLoaded = [] {
    const SharedLibrary library(
        "libnccl.so.2", cuda::toolkit_folders(),
        "several GPUs need NCCL 2.13 or later; install it and name its folder in "
        "LD_LIBRARY_PATH, or use --device cpu");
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

/// One of NCCL's communicators, with the stream that its transfers run on, one after the other.
class Channel {
 public:
  Channel(const RankGroup& group, const std::shared_ptr<cuda::Queue>& queue) : stream_(queue) {
    ncclUniqueId id{};
    if (group.rank == 0) check_nccl(nccl().ncclGetUniqueId(&id));
    check_nccl(
        nccl().ncclCommInitRank(&comm_, group.size, gather_values(group, id).front(), group.rank));
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  // After a failure, transfers may be waiting for a rank that will never come.
  ~Channel() {
    if (std::uncaught_exceptions() > 0) {
      nccl().ncclCommAbort(comm_);
    } else {
      stream_.finish();
      nccl().ncclCommDestroy(comm_);
    }
  }

  /// What `post` starts goes on together.
  Ticket start(FunctionRef<void(ncclComm_t, CUstream)> post) {
    return stream_.start([&](CUstream stream) {
      check_nccl(nccl().ncclGroupStart());
      post(comm_, stream);
      check_nccl(nccl().ncclGroupEnd());
    });
  }

  cuda::SideStream& stream() { return stream_; }

 private:
  cuda::SideStream stream_;
  ncclComm_t comm_ = nullptr;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const RankGroup& group, Backend& backend, Pattern pattern, Index& received_bytes)
      : group_(group), backend_(backend), received_bytes_(received_bytes) {
    channels_[0].emplace(group, cuda::queue_of(backend));
    if (pattern != Pattern::Neighbours) return;
    channels_[1].emplace(group, cuda::queue_of(backend));
    greet_neighbours();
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
    return start(0, [&](ncclComm_t comm, CUstream stream) {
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
    return start(0, [&](ncclComm_t comm, CUstream stream) {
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
    return start(0, [&](ncclComm_t comm, CUstream stream) {
      check_nccl(nccl().ncclAllReduce(values.data(), values.data(), values.size(), ncclFloat32,
                                      ncclSum, comm, stream));
    });
  }

  Ticket send(std::span<const std::byte> bytes, int to) override {
    return start(channel_between(group_.rank, to), [&](ncclComm_t comm, CUstream stream) {
      check_nccl(nccl().ncclSend(bytes.data(), bytes.size(), ncclUint8, to, comm, stream));
    });
  }

  Ticket receive(std::span<std::byte> bytes, int from) override {
    received_bytes_ += std::ssize(bytes);
    return start(channel_between(from, group_.rank), [&](ncclComm_t comm, CUstream stream) {
      check_nccl(nccl().ncclRecv(bytes.data(), bytes.size(), ncclUint8, from, comm, stream));
    });
  }

  void wait(Ticket ticket) override {
    channel(ticket % 2).stream().hold_operations_for(ticket / 2);
  }

 private:
  Channel& channel(std::size_t number) { return channels_.at(number).value(); }

  /// A ticket's lowest bit is its channel.
  Ticket start(std::size_t number, FunctionRef<void(ncclComm_t, CUstream)> post) {
    return 2 * channel(number).start(post) + number;
  }

  // A send holds up its stream until it is received. On one stream, two stages that each send
  // before they receive would wait for ever.
  std::size_t channel_between(int sender, int receiver) const {
    return channels_[1] && receiver < sender ? 1 : 0;
  }

  // NCCL connects two ranks on their first transfer, and the host waits for the other meanwhile.
  void greet_neighbours() {
    const Buffer memory = backend_.allocate(2);
    for (const int step : {1, -1}) {
      Channel& way = channel(step > 0 ? 0 : 1);
      const Range ranks{0, group_.size};
      way.stream().wait(way.start([&](ncclComm_t comm, CUstream stream) {
        if (ranks.contains(group_.rank + step))
          check_nccl(nccl().ncclSend(memory.get(), 1, ncclUint8, group_.rank + step, comm, stream));
        if (ranks.contains(group_.rank - step))
          check_nccl(
              nccl().ncclRecv(memory.get() + 1, 1, ncclUint8, group_.rank - step, comm, stream));
      }));
    }
  }

  RankGroup group_;
  Backend& backend_;
  Index& received_bytes_;
  std::unique_ptr<Communicator> own_host_;
  std::array<std::optional<Channel>, 2> channels_;
};

}  // namespace

void require_nccl() { nccl(); }

std::unique_ptr<Communicator> connect_gpus(const RankGroup& group, Backend& backend,
                                           Pattern pattern, Index& received_bytes) {
  return std::make_unique<NcclCommunicator>(group, backend, pattern, received_bytes);
}

}  // namespace graft
