#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <set>

#include "server/adapters/offered_adapter.h"

namespace graft::server {

/// The stores that a server was given. Any thread may call it.
///
/// A pulled adapter's PeerRevision has its content hash, which is the same at every peer, where a
/// store's revisions are not.
class PeerStores {
 public:
  /// Throws InputError for an address that is none, or if there are peers and no provider.
  /// `puller` and `reporter` must outlive it.
  PeerStores(std::span<const std::string> addresses, const std::string& key, fabric::Puller& puller,
             Reporter& reporter);

  std::size_t size() const { return peers_.size(); }
  const std::string& url(std::size_t peer) const { return peers_[peer].store.url(); }

  /// Whether it let `revisions` time out, and has not answered since.
  bool is_silent(std::size_t peer) const { return peers_[peer].is_silent; }

  /// What those that answer have, in all or `among` these. The silent ones are not asked.
  std::set<std::string> names(const std::optional<std::vector<std::string>>& among = {});
  bool has(const std::string& name);
  /// Nothing if it does not answer.
  fabric::Revisions revisions(std::size_t peer,
                              const std::optional<std::vector<std::string>>& names,
                              const std::function<bool()>& gives_up = {});

  /// The content hash that a revision had when it was opened, or else empty.
  std::string content_of(std::size_t peer, const std::string& name,
                         const std::string& revision) const;
  /// Forgets those of all other names.
  void keep_contents(std::size_t peer, FunctionRef<bool(const std::string& name)> keeps);

  using Receiver = FunctionRef<void(OfferedAdapter&)>;
  using Wanted = FunctionRef<bool(const std::string& content)>;

  /// Has `receive` read the adapter from each peer that has it, until that succeeds. False if all
  /// say that they have none. Otherwise it throws HttpError, with each peer's answer.
  bool pull(const std::string& name, Receiver receive);
  /// From that one alone, if its content hash is wanted. False if it has no such adapter. Throws
  /// TransferError.
  bool pull_from(std::size_t peer, const std::string& name, Wanted is_wanted, Receiver receive);

 private:
  struct Seen {
    std::string revision;
    std::string content;
  };

  struct Peer {
    Peer(fabric::Remote remote, fabric::Puller& puller) : store(std::move(remote), puller) {}

    fabric::StoreClient store;
    std::atomic<fabric::Clock::time_point> failed{};
    std::atomic<bool> is_silent = false;
    /// By name, under `mutex_`.
    std::map<std::string, Seen> seen;
  };

  bool failed_lately(std::size_t peer) const;
  void note_failure(std::size_t peer, std::string_view message);

  Reporter& reporter_;
  mutable std::mutex mutex_;
  std::deque<Peer> peers_;
};

}  // namespace graft::server
