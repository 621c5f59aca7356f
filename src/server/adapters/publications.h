#pragma once

#include "graft/server.h"
#include "server/adapters/registry.h"
#include "server/http/connection.h"
#include "server/state/kept_publications.h"

namespace graft::server {

/// A server's side of `graft train --publish`. Any thread may call it.
class Publications {
 public:
  /// All must outlive it. `has_key` says whether callers have had to present one.
  Publications(AdapterRegistry& adapters, KeptPublications& kept, fabric::Puller& puller,
               bool has_key)
      : adapters_(adapters), kept_(kept), puller_(puller), has_key_(has_key) {}

  /// Once, after `pinned` have been pinned: serves what was published before the start, and from
  /// then on keeps what is published.
  void restore(const std::vector<NamedAdapter>& pinned, const AdapterFolder& folder,
               Reporter& reporter);

  /// Returns once a restart would find the name as it stands now. Throws InputError if it will not.
  void await_disk(const std::string& name);

  /// Each gives the text of the answer. `reporter` hears of a run's first version.
  std::string hello(const Json& body, const Connection& connection);
  std::string publish(const Json& body, Connection& connection, Reporter& reporter);

 private:
  void check_caller(const Json& body, const Connection& connection) const;

  AdapterRegistry& adapters_;
  KeptPublications& kept_;
  fabric::Puller& puller_;
  const bool has_key_;
  const std::uint64_t instance_ = fabric::random_word();
};

}  // namespace graft::server
