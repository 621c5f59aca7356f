#include "fabric/network.h"

#include <fmt/format.h>

#include <algorithm>

#include "fabric/protocol.h"
#include "platform/error.h"

namespace graft::fabric {

const std::vector<std::string>& Network::providers() {
  const std::scoped_lock lock(mutex_);
  if (!providers_) providers_ = find_providers(kind_);
  return *providers_;
}

std::vector<std::string> Network::common(std::span<const std::string> theirs) {
  const std::vector<std::string>& own = providers();
  std::vector<std::string> both;
  for (const std::string& name : theirs) {
    if (std::ranges::count(own, name) > std::ranges::count(both, name)) both.push_back(name);
  }
  if (!both.empty()) return both;
  throw Refusal(400, "provider",
                format_message("one side has libfabric's {} and the other {:.200}; give both "
                               "the same @fabric",
                               fmt::join(own, ", "), fmt::to_string(fmt::join(theirs, ", "))));
}

Domain& Network::domain(const std::string& provider, const std::string& local_host) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Domain>& domain = domains_[{provider, local_host}];
  if (!domain) domain = open_domain(provider, local_host);
  return *domain;
}

}  // namespace graft::fabric
