#pragma once

#include "server/adapters/registry.h"

namespace graft::server {

/// Keeps each slot that a peer has filled at the version of the first peer that can give it. Each
/// peer has a thread, so that none waits for another.
class PeerWatch {
 public:
  /// All must outlive it.
  PeerWatch(AdapterRegistry& adapters, PeerStores& peers, Reporter& reporter);

 private:
  /// What came of asking a peer about the slots.
  struct Round {
    std::set<std::string> gives;
    /// The names that it leaves to later peers, each with the content hash that was in the slot.
    std::map<std::string, std::string> passes;
  };

  /// With one name at one peer.
  struct Trouble {
    /// The content hash that the server has had to refuse.
    std::string refused;
    /// The revision whose failure has been logged.
    std::string logged;
  };

  void watch(std::size_t peer, const std::stop_token& stop);
  bool has_turn(std::size_t peer, const std::string& name, const PeerRevision& held) const;
  /// Whether the slot has that peer's version afterwards.
  bool follow(std::size_t peer, const std::string& name, const std::string& revision,
              const std::string& held, Trouble& trouble, const std::stop_token& stop);

  AdapterRegistry& adapters_;
  PeerStores& peers_;
  Reporter& reporter_;
  mutable std::mutex mutex_;
  /// Each peer's last.
  std::vector<Round> rounds_;
  std::vector<std::jthread> threads_;
};

}  // namespace graft::server
