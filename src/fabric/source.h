#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "fabric/image.h"
#include "fabric/network.h"
#include "fabric/protocol.h"

namespace graft::fabric {

/// The side that is read from. It drives its endpoints while an offer stands, and else sleeps. Any
/// thread may call it.
class Source {
 public:
  /// Throws InputError if this machine has no such provider.
  explicit Source(Fabric kind);
  ~Source();

  const std::vector<std::string>& providers() { return network_.providers(); }

  /// Lets a reader that has those providers, and reaches this side at `local_host`, read `image`
  /// until the offer is closed or its time is up. Throws Refusal if no provider suits both.
  Offer offer(const std::shared_ptr<const SharedImage>& image,
              std::span<const std::string> providers, const std::string& local_host);

  enum class Outcome : std::uint8_t { AllRead, Unknown };
  /// Does nothing if the offer has ended.
  void close(std::uint64_t offer, Outcome outcome);

 private:
  class Outlet;

  Network network_;
  std::mutex mutex_;
  std::list<Outlet> outlets_;
};

}  // namespace graft::fabric
