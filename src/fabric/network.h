#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "fabric/transport.h"

namespace graft::fabric {

/// The providers that a process may use, and its open domains. Any thread may call it.
class Network {
 public:
  explicit Network(Fabric kind) : kind_(kind) {}

  /// The first call loads libfabric. Throws InputError if that fails, or if it has none.
  const std::vector<std::string>& providers();

  /// The best of these that the other side has too. Throws Refusal if there is none.
  std::string choose(std::span<const std::string> theirs);

  /// It lives as long as this does.
  Domain& domain(const std::string& provider, const std::string& local_host);

 private:
  const Fabric kind_;
  std::mutex mutex_;
  std::optional<std::vector<std::string>> providers_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Domain>> domains_;
};

}  // namespace graft::fabric
