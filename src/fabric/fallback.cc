#include "fabric/fallback.h"

#include <fmt/format.h>

#include <algorithm>

namespace graft::fabric {

bool Fallback::failed_lately(const std::string& provider) const {
  // A try costs as much as a timeout, but the cause may have been a peer that was restarting.
  constexpr std::chrono::minutes kFailureMemory{10};
  const auto found = failures_.find(provider);
  return found != failures_.end() && Clock::now() - found->second < kFailureMemory;
}

std::vector<std::string> Fallback::order(std::vector<std::string> providers) const {
  const std::scoped_lock lock(mutex_);
  std::ranges::stable_partition(providers,
                                [this](const std::string& name) { return !failed_lately(name); });
  return providers;
}

std::optional<std::string> Fallback::note(const ProviderError& error,
                                          std::span<const std::string> providers) {
  // What fails over tcp is the peer or the network.
  if (error.provider.starts_with("tcp")) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto next = std::ranges::find_if(providers, [&](const std::string& name) {
    return name != error.provider && !failed_lately(name);
  });
  if (next == providers.end()) return std::nullopt;
  if (!failed_lately(error.provider)) failures_[error.provider] = Clock::now();
  return fmt::format("libfabric's provider {} failed ({}); going on with {}", error.provider,
                     error.what(), *next);
}

}  // namespace graft::fabric
