#include "comm/mpi/session.h"

namespace graft::mpi {
namespace {

// MPI counts in `int`, so more than this many bytes go in several calls.
constexpr Index kWindow = Index{1} << 30;

template <class Body>
void for_windows(Index bytes, const Body& body) {
  for (Index first = 0; first < bytes; first += kWindow) {
    body(first, static_cast<int>(std::min(kWindow, bytes - first)));
  }
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(Session& session, MPI_Comm comm) : session_(session), comm_(comm) {
    MPI_Comm_rank(comm, &rank_);
    MPI_Comm_size(comm, &size_);
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override {
    if (comm_ != MPI_COMM_WORLD) session_.free(comm_);
  }

  std::unique_ptr<Communicator> split(int color) override {
    std::unique_ptr<Communicator> result;
    session_.run_blocking(comm_, [&] {
      MPI_Comm part = MPI_COMM_NULL;
      MPI_Comm_split(comm_, color, rank_, &part);
      result = make_communicator(session_, part);
    });
    return result;
  }

  Ticket all_gather(const std::byte* own, std::byte* whole,
                    std::span<const Range> ranges) override {
    const Range mine = ranges[rank_];
    return session_.start([&](Requests& requests) {
      for_windows(ranges.back().end(), [&](Index first, int bytes) {
        std::vector<int>& counts = requests.counts.emplace_back(size_);
        std::vector<int>& places = requests.counts.emplace_back(size_);
        for (int rank = 0; rank < size_; ++rank) {
          const Range part = overlap(ranges[rank], {first, bytes});
          counts[rank] = static_cast<int>(part.count);
          places[rank] = part.count > 0 ? static_cast<int>(part.first - first) : 0;
          if (rank != rank_) requests.received_bytes += part.count;
        }
        const void* sent = own + std::clamp<Index>(first - mine.first, 0, mine.count);
        MPI_Iallgatherv(own == whole + mine.first ? MPI_IN_PLACE : sent, counts[rank_], MPI_BYTE,
                        whole + first, counts.data(), places.data(), MPI_BYTE, comm_,
                        requests.add());
      });
    });
  }

  // MPI_Ialltoallv posts just these messages, but cannot reach beyond 2^31 units.
  Ticket all_to_all(const std::byte* from, std::span<const Range> sent, std::byte* to,
                    std::span<const Range> received, Index unit) override {
    const auto bytes = [unit](auto* data, Range range) {
      return std::span(data + range.first * unit, range.count * unit);
    };
    std::ranges::copy(bytes(from, sent[rank_]), bytes(to, received[rank_]).begin());
    return session_.start([&](Requests& requests) {
      for (int distance = 1; distance < size_; ++distance) {
        const int source = (rank_ + size_ - distance) % size_;
        const int target = (rank_ + distance) % size_;
        post_receive(bytes(to, received[source]), source, requests);
        post_send(bytes(from, sent[target]), target, requests);
      }
    });
  }

  Ticket all_reduce(std::span<float> values) override {
    const std::span<std::byte> all = std::as_writable_bytes(values);
    return session_.start([&](Requests& requests) {
      requests.received_bytes = all_reduce_bytes(std::ssize(all), size_);
      for_windows(std::ssize(all), [&](Index first, int bytes) {
        MPI_Iallreduce(MPI_IN_PLACE, &all[first], bytes / 4, MPI_FLOAT, MPI_SUM, comm_,
                       requests.add());
      });
    });
  }

  Ticket send(std::span<const std::byte> bytes, int to) override {
    return session_.start([&](Requests& requests) { post_send(bytes, to, requests); });
  }

  Ticket receive(std::span<std::byte> bytes, int from) override {
    return session_.start([&](Requests& requests) { post_receive(bytes, from, requests); });
  }

  void wait(Ticket ticket) override { session_.wait(ticket); }

 private:
  void post_send(std::span<const std::byte> all, int to, Requests& requests) const {
    for_windows(std::ssize(all), [&](Index first, int bytes) {
      MPI_Isend(&all[first], bytes, MPI_BYTE, to, 0, comm_, requests.add());
    });
  }

  void post_receive(std::span<std::byte> all, int from, Requests& requests) const {
    requests.received_bytes += std::ssize(all);
    for_windows(std::ssize(all), [&](Index first, int bytes) {
      MPI_Irecv(&all[first], bytes, MPI_BYTE, from, 0, comm_, requests.add());
    });
  }

  Session& session_;
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(Session& session, MPI_Comm comm) {
  return std::make_unique<MpiCommunicator>(session, comm);
}

}  // namespace graft::mpi
