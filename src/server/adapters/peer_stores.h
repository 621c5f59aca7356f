#pragma once

#include <atomic>
#include <deque>
#include <set>

#include "server/adapters/offered_adapter.h"

namespace graft::server {

/// The stores that a server was given. Any thread may call it.
class PeerStores {
 public:
  /// Throws InputError for an address that is none, or if there are peers and no provider.
  /// `puller` and `reporter` must outlive it.
  PeerStores(std::span<const std::string> addresses, const std::string& key, fabric::Puller& puller,
             Reporter& reporter);

  std::size_t size() const { return peers_.size(); }

  /// What those that answer have.
  std::set<std::string> names();
  bool has(const std::string& name);
  /// Nothing if it does not answer.
  fabric::Revisions revisions(std::size_t peer,
                              const std::optional<std::vector<std::string>>& names);

  using Receiver = FunctionRef<void(OfferedAdapter&)>;

  /// Has `receive` read the adapter from each peer that has it, until that succeeds or throws
  /// InputError. False if all say that they have none. Otherwise it throws HttpError, with each
  /// peer's failure.
  bool pull(const std::string& name, Receiver receive);
  /// From that one alone. Throws TransferError.
  bool pull_from(std::size_t peer, const std::string& name, Receiver receive);

 private:
  struct Peer {
    Peer(fabric::Remote remote, fabric::Puller& puller) : store(std::move(remote), puller) {}

    fabric::StoreClient store;
    std::atomic<fabric::Clock::time_point> failed{};
  };

  std::set<std::string> names_among(const std::optional<std::vector<std::string>>& names);
  bool failed_lately(std::size_t peer) const;
  void note_failure(std::size_t peer, std::string_view message);

  Reporter& reporter_;
  std::deque<Peer> peers_;
};

}  // namespace graft::server
