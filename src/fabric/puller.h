#pragma once

#include <mutex>
#include <semaphore>

#include "fabric/fallback.h"
#include "fabric/image.h"
#include "fabric/network.h"
#include "fabric/protocol.h"

namespace graft::fabric {

/// An offer, what it holds, and this side's IP address on the way to it.
struct Opening {
  Offer offer;
  Manifest manifest;
  std::string local_host;
};

/// Throws TransferError if an image of that size would not fit in the free memory.
void check_room(Index bytes);

/// The side that reads. Any thread may call it.
class Puller {
 public:
  static constexpr std::size_t kMaxPulls = 6;

  /// `timeout` is how long the other side may be silent.
  Puller(Fabric kind, Seconds timeout);
  ~Puller();

  Seconds timeout() const { return timeout_; }
  /// Throws InputError if this machine has none.
  const std::vector<std::string>& providers() { return network_.providers(); }

  /// Gets each tensor's bytes in order, some at a time. They are not checked yet.
  using Sink = FunctionRef<void(std::size_t tensor, Index skipped, std::span<const std::byte>)>;

  /// Reads an offer, and checks each tensor's checksum after its last part. Throws ProviderError,
  /// or Refusal for a provider that this side lacks.
  void read(const Opening& opening, Sink sink);
  /// The same into memory.
  AdapterImage pull(const Opening& opening);

 private:
  class Reader;

  void read_over(Domain& domain, const Opening& opening, Sink sink);
  std::unique_ptr<Reader> take_reader(Domain& domain, const Offer& offer);

  Network network_;
  const Seconds timeout_;
  std::counting_semaphore<kMaxPulls> room_{kMaxPulls};
  BufferRecycler images_;
  std::mutex mutex_;
  /// Kept, since tcp takes 60 ms to open an endpoint and connect it.
  std::vector<std::unique_ptr<Reader>> idle_;
};

}  // namespace graft::fabric
