#pragma once

#include "server/adapters/registry.h"
#include "server/http/connection.h"

namespace graft::server {

/// A server's side of `graft train --publish`. Any thread may call it.
class Publications {
 public:
  /// Both must outlive it. `has_key` says whether callers have had to present one.
  Publications(AdapterRegistry& adapters, fabric::Puller& puller, bool has_key)
      : adapters_(adapters), puller_(puller), has_key_(has_key) {}

  /// Each gives the text of the answer. `reporter` hears of a run's first version.
  std::string hello(const Json& body, const Connection& connection);
  std::string publish(const Json& body, const Connection& connection, Reporter& reporter);

 private:
  void check_caller(const Json& body, const Connection& connection) const;

  AdapterRegistry& adapters_;
  fabric::Puller& puller_;
  const bool has_key_;
  const std::uint64_t instance_ = fabric::random_word();
};

}  // namespace graft::server
