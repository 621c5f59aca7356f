#pragma once

#include "server/adapters/registry.h"

namespace graft::server {

/// Replaces the adapters in slots whose files have changed at the store that they came from.
class PeerWatch {
 public:
  /// All must outlive it.
  PeerWatch(AdapterRegistry& adapters, PeerStores& peers, Reporter& reporter);

 private:
  /// The revisions, by name, that the server has had to refuse.
  using Refused = std::map<std::string, std::string>;

  void watch(std::size_t peer, const std::stop_token& stop);
  void follow(std::size_t peer, const std::string& name, const std::string& revision,
              Refused& refused, const std::stop_token& stop);

  AdapterRegistry& adapters_;
  PeerStores& peers_;
  Reporter& reporter_;
  std::vector<std::jthread> threads_;
};

}  // namespace graft::server
