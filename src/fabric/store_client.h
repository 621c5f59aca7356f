#pragma once

#include <map>
#include <optional>

#include "fabric/puller.h"

namespace graft::fabric {

/// By adapters' names, a text that changes whenever their files do.
using Revisions = std::map<std::string, std::string>;

/// Asks one store. Any thread may call it, and each call throws TransferError.
class StoreClient {
 public:
  /// `puller` must outlive it.
  StoreClient(Remote store, Puller& puller) : store_(std::move(store)), puller_(puller) {}

  const std::string& url() const { return store_.url; }

  /// All that it has, or those of `names`.
  Revisions list(const std::optional<std::vector<std::string>>& names,
                 std::function<bool()> gives_up = {}) const;

  struct Opened {
    Opening opening;
    std::string revision;
  };

  /// Nothing if it has no such adapter.
  std::optional<Opened> open(const std::string& name) const;
  /// Tells it that no read of this offer is under way. It throws nothing.
  void close(const Offer& offer) const;

  /// After a read that failed, has later offers made over another provider. Gives the warning for
  /// that, or nothing if there is no other to try.
  std::optional<std::string> fall_back(const ProviderError& error) const {
    return fallback_.note(error, puller_.providers());
  }

  Puller& puller() const { return puller_; }

 private:
  Remote store_;
  Puller& puller_;
  mutable Fallback fallback_;
};

}  // namespace graft::fabric
