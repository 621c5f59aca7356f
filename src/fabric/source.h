#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "fabric/fallback.h"
#include "fabric/image.h"
#include "fabric/network.h"
#include "fabric/protocol.h"

namespace graft::fabric {

/// The side that is read from. It drives its endpoints while an offer stands, and else sleeps. Any
/// thread may call it.
class Source {
 public:
  using Warn = std::function<void(const std::string&)>;

  /// Throws InputError if this machine has no such provider. `warn` hears of one that fails.
  explicit Source(Fabric kind, Warn warn = {});
  ~Source();

  const std::vector<std::string>& providers() { return network_.providers(); }

  /// Lets a reader that has those providers, and reaches this side at `local_host`, read `image`
  /// until the offer is closed or its time is up. It takes the first of them that works here.
  /// Throws Refusal if this side has none of them.
  Offer offer(const std::shared_ptr<const SharedImage>& image,
              std::span<const std::string> providers, const std::string& local_host);

  enum class Outcome : std::uint8_t { AllRead, Unknown };
  /// Does nothing if the offer has ended.
  void close(std::uint64_t offer, Outcome outcome);

 private:
  class Outlet;

  Offer offer_over(const std::string& provider, const std::shared_ptr<const SharedImage>& image,
                   const std::string& local_host);

  Network network_;
  Warn warn_;
  Fallback fallback_;
  std::mutex mutex_;
  std::list<Outlet> outlets_;
};

}  // namespace graft::fabric
