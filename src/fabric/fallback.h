#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "fabric/transport.h"

namespace graft::fabric {

/// A transfer failed over that provider, and may work over another.
class ProviderError : public TransferError {
 public:
  ProviderError(std::string its_provider, const std::string& message)
      : TransferError(message), provider(std::move(its_provider)) {}

  std::string provider;
};

/// Remembers which RDMA providers have failed lately, so that tcp is tried before them. Any thread
/// may call it.
class Fallback {
 public:
  /// The same, with those that failed last. They stay, since the other side may have no other.
  std::vector<std::string> order(std::vector<std::string> providers) const;

  /// Notes a failure. If another of `providers` is worth a try at once, gives the warning for that.
  std::optional<std::string> note(const ProviderError& error,
                                  std::span<const std::string> providers);

 private:
  bool failed_lately(const std::string& provider) const;

  mutable std::mutex mutex_;
  std::map<std::string, Clock::time_point> failures_;
};

}  // namespace graft::fabric
