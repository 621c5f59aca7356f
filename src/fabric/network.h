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

  /// Those of the other side's that this one has too, in its order. Throws Refusal if there is
  /// none.
  std::vector<std::string> common(std::span<const std::string> theirs);

  /// It lives as long as this does.
  Domain& domain(const std::string& provider, const std::string& local_host);

 private:
  const Fabric kind_;
  std::mutex mutex_;
  std::optional<std::vector<std::string>> providers_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Domain>> domains_;
};

}  // namespace graft::fabric
